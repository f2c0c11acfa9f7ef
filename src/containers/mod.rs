//! Containers that are spread over all workers.
