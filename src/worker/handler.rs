//! The table of handlers, which the linker assembles.
//!
//! Wherever a handler is named, its trampoline adds itself to one section of the executable. All
//! ranks run the same build, so an index into that section means the same everywhere, and no
//! address ever crosses a lane.
#![allow(unsafe_code)]

use std::arch::asm;
use std::mem::size_of;
use std::ops::ControlFlow;
use std::panic::Location;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::Worker;
use crate::protocol::frame::{MAX_HANDLERS, Run};
use crate::sys::build_id;

/// Runs the calls of one run. It must be sound for any bytes.
pub(super) trait Trampoline {
    /// Breaks if it has left some calls with [`Worker::pause_at`].
    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()>;

    /// The handler's type, for reports.
    fn name() -> &'static str;
}

#[repr(C)]
pub(super) struct Entry {
    pub run: fn(&Worker, &Run<'_>) -> ControlFlow<()>,
    name: fn() -> &'static str,
    /// Where this process first sent the handler, or null. Relaxed: it points to a constant.
    site: AtomicPtr<Location<'static>>,
    /// Makes the size a power of two, so that an id costs a shift.
    _padding: usize,
}

/// The whole table, for threads to keep at hand.
#[derive(Clone, Copy)]
pub(super) struct Table(&'static [Entry]);

impl Table {
    pub fn get() -> Self {
        let table = table();
        Self(&table[..table.len().min(MAX_HANDLERS)])
    }

    #[inline]
    pub fn entry(self, id: usize) -> Option<&'static Entry> {
        self.0.get(id)
    }

    #[inline]
    pub fn id_of(self, handler: Handler) -> usize {
        let id = handler.0.wrapping_sub(self.0.as_ptr().addr()) / size_of::<Entry>();
        assert!(
            id < self.0.len(),
            "this handler lies outside rankwire's table, as it does when the two are in different \
             Rust dylibs. Link them into one executable or cdylib."
        );
        id
    }
}

unsafe extern "C" {
    // The linker defines both for a section whose name is a C identifier.
    static __start_rankwire_handlers: [usize; 0];
    static __stop_rankwire_handlers: [usize; 0];
}

// Never inlined: from a Rust dylib, the symbols would name that library's own section.
#[inline(never)]
fn table() -> &'static [Entry] {
    let start = (&raw const __start_rankwire_handlers).addr();
    let len = ((&raw const __stop_rankwire_handlers).addr() - start) / size_of::<Entry>();
    // SAFETY: only `Handler::of` adds to the section, each time one aligned `Entry`, and once the
    // program is loaded only their atomics are written.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start), len) }
}

/// Equal on two ranks only if their handler tables are.
pub(crate) fn build_identity() -> [u64; 2] {
    [build_id::of_object_at(table().as_ptr().addr()), table().len() as u64]
}

/// The address of an entry of the table. One trampoline may have several.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handler(usize);

impl Handler {
    #[inline(always)]
    pub(super) fn of<T: Trampoline>() -> Self {
        macro_rules! add_entry {
            ($($load_address:literal),+) => {{
                let entry;
                // SAFETY: at run time this only computes an address. The four words make an `Entry`.
                unsafe {
                    asm!(
                        ".pushsection rankwire_handlers,\"aw\",%progbits",
                        ".balign 8",
                        "2: .quad {run}, {name}, 0, 0",
                        ".popsection",
                        $($load_address,)+
                        run = sym <T as Trampoline>::run,
                        name = sym <T as Trampoline>::name,
                        entry = out(reg) entry,
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
                Self(entry)
            }};
        }
        #[cfg(target_arch = "x86_64")]
        return add_entry!("lea {entry}, [rip + 2b]");
        #[cfg(target_arch = "aarch64")]
        return add_entry!("adrp {entry}, 2b", "add {entry}, {entry}, :lo12:2b");
    }

    /// Its id plus some constant of this process, which takes no load.
    #[inline(always)]
    pub fn tag(self) -> usize {
        self.0 / size_of::<Entry>()
    }

    /// Remembers where the handler is sent from, unless a place is known.
    #[inline(always)]
    pub(super) fn note_site(self, site: &'static Location<'static>) {
        // SAFETY: a `Handler` is the address of an `Entry` in a section that is never unmapped
        // while its code can run.
        let entry = unsafe { &*std::ptr::with_exposed_provenance::<Entry>(self.0) };
        if entry.site.load(Ordering::Relaxed).is_null() {
            std::hint::cold_path();
            entry.site.store(std::ptr::from_ref(site).cast_mut(), Ordering::Relaxed);
        }
    }

    /// Where this process has sent the handler from, if it has.
    pub fn site(id: usize) -> Option<&'static Location<'static>> {
        // SAFETY: it is null, or the `'static` reference that `note_site` stored.
        unsafe { table().get(id)?.site.load(Ordering::Relaxed).as_ref() }
    }

    pub fn id(self) -> usize {
        Table::get().id_of(self)
    }

    pub fn with_id(id: usize) -> Option<Self> {
        table().get(id).map(|entry| Self(std::ptr::from_ref(entry).addr()))
    }

    /// The path of the program's function or closure.
    pub fn name(id: usize) -> &'static str {
        table().get(id).map_or("(unknown)", |entry| unwrapped((entry.name)()))
    }
}

/// A closure of ours that wraps a handler has it as its function's last type argument.
fn unwrapped(name: &str) -> &str {
    let Some(wrapper) =
        name.strip_suffix(">::{{closure}}").filter(|_| name.starts_with("rankwire::"))
    else {
        return name;
    };
    let mut depth = 0;
    let start = wrapper.rfind(|c| {
        depth += i32::from(matches!(c, '>' | ')' | ']')) - i32::from(matches!(c, '<' | '(' | '['));
        depth < 0 || depth == 0 && c == ','
    });
    let last = start.map_or("", |start| wrapper[start + 1..].trim_start());
    if last.contains("::") { unwrapped(last) } else { name }
}

/// Makes a handler out of nothing, on the rank that runs it.
#[inline(always)]
pub(super) fn conjure<F: Copy + Send + Sync + 'static>() -> F {
    const {
        assert!(
            size_of::<F>() == 0,
            "a handler must capture nothing and cannot be a function pointer, since it runs in \
             another process: pass the values as its argument, or keep them in a State"
        );
    }
    // SAFETY: `F` has no bytes. Its trampoline is called only after a thread of this same build
    // held an `F`, and that value may be copied, sent to any thread and kept for ever.
    unsafe { std::ptr::dangling::<F>().read() }
}

#[cfg(test)]
mod tests {
    use super::unwrapped;

    #[test]
    fn a_wrapped_handler_is_named_as_the_program_wrote_it() {
        let ours =
            |inner| format!("rankwire::Worker::send<(u8, [u8; 2]), {inner}>::{{{{closure}}}}");
        for name in ["app::main::{{closure}}", "app::visit<(u8, u16), app::Node>"] {
            assert_eq!(unwrapped(name), name);
            assert_eq!(unwrapped(&ours(name.to_owned())), name);
            assert_eq!(unwrapped(&ours(ours(name.to_owned()))), name);
        }
        assert_eq!(unwrapped(&ours("u64".to_owned())), ours("u64".to_owned()));
    }
}
