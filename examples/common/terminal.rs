//! Where a progress bar goes.

use indicatif::ProgressDrawTarget;

/// Standard error, if a person is watching it. mpirun passes a rank's on through a pipe, so the
/// parent's counts too.
pub fn watched() -> Option<ProgressDrawTarget> {
    let is_terminal = |process| {
        let file = std::fs::read_link(format!("/proc/{process}/fd/2")).unwrap_or_default();
        ["/dev/pts/", "/dev/tty"].iter().any(|name| file.to_string_lossy().starts_with(name))
    };
    let is_piped = std::fs::read_link("/proc/self/fd/2").is_ok_and(|file| file.is_relative());
    (is_terminal(std::process::id())
        || is_piped && is_terminal(std::os::unix::process::parent_id()))
    .then(|| ProgressDrawTarget::term_like_with_hz(Box::new(console::Term::stderr()), 4))
}
