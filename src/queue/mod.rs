//! A queue between the processes of a host.
