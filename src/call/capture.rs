//! The checks that a handler captures nothing, and the compiler's words if it does.

/// What a handler is besides a function: it has nothing that is tied to its thread or its caller.
///
/// It stands for `Copy + Send + Sync + 'static`, and gives a clearer error than those. `cargo build`
/// also checks that the handler has no size.
///
/// ```
/// use rankwire::{CapturesNothing, Worker};
///
/// fn send_to_next(w: &Worker, f: impl Fn(&Worker, u8) + CapturesNothing) {
///     w.send::<u8, _>((w.id() + 1) % w.size(), f, 7);
/// }
/// # rankwire::run(rankwire::Config::new().standalone(), |w| Ok(send_to_next(w, |_, n| assert_eq!(n, 7)))).unwrap();
/// ```
#[diagnostic::on_unimplemented(
    message = "a handler must capture nothing, since it runs in another process",
    label = "this handler uses a variable from outside it",
    note = "if that is the outer `w`, name the handler's first parameter `w` and use it: `|w, argument| ...`",
    note = "pass any other value in the call's argument, or keep it in a `State`"
)]
pub trait CapturesNothing: Copy + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<F: Copy + Send + Sync + 'static> CapturesNothing for F {}

/// Fails the build if the handler's type has a size. Each public method that takes a handler begins with
/// it, since the compiler names the line that calls the function in which such a check fails.
macro_rules! refuse_captures {
    ($handler:ty) => {
        const {
            assert!(
                size_of::<$handler>() == 0,
                "a handler must capture nothing and cannot be a function pointer, since it runs in \
                 another process: pass the values as its argument, or keep them in a State"
            );
        }
    };
}
pub(crate) use refuse_captures;
