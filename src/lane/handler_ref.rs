//! The table of handlers, which the linker assembles.
//!
//! Wherever a handler is named, its trampoline adds itself to one section of the executable. All
//! ranks run the same build, so an index into that section means the same everywhere, and no
//! address ever crosses a lane.
#![allow(unsafe_code)]

use std::panic::Location;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::protocol::frame::MAX_HANDLERS;
use crate::sys::build_id;

/// One entry of the table. `worker/registry.rs` adds them.
#[repr(C)]
pub(crate) struct HandlerEntry {
    /// The function that runs a run of calls. Only the code that adds entries knows its signature.
    pub trampoline: unsafe fn(),
    /// Returns the name of the handler's type.
    name: fn() -> &'static str,
    /// The line from which this process first sent the handler, or null. Relaxed: it points to a
    /// constant.
    site: AtomicPtr<Location<'static>>,
    /// Makes the size a power of two, so that an id costs a shift.
    _padding: usize,
}

/// The whole table. A thread keeps a copy, which saves it a call for each lookup.
#[derive(Clone, Copy)]
pub(crate) struct HandlerTable(&'static [HandlerEntry]);

impl HandlerTable {
    pub fn get() -> Self {
        let table = table();
        Self(&table[..table.len().min(MAX_HANDLERS)])
    }

    #[inline]
    pub fn entry(self, id: usize) -> Option<&'static HandlerEntry> {
        self.0.get(id)
    }

    #[inline]
    pub fn id_of(self, handler: Handler) -> usize {
        let id = handler.0.wrapping_sub(self.0.as_ptr().addr()) / size_of::<HandlerEntry>();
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
fn table() -> &'static [HandlerEntry] {
    let start = (&raw const __start_rankwire_handlers).addr();
    let len = ((&raw const __stop_rankwire_handlers).addr() - start) / size_of::<HandlerEntry>();
    // SAFETY: only `handler_of` adds to the section, each time one aligned `HandlerEntry`, and once the
    // program is loaded only their atomics are written.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start), len) }
}

/// Returns a value that is equal on two ranks only if their handler tables are.
pub(crate) fn build_identity() -> [u64; 2] {
    [build_id::of_object_at(table().as_ptr().addr()), table().len() as u64]
}

/// The address of an entry of the table. One trampoline may have several.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handler(usize);

impl Handler {
    /// # Safety
    /// `address` is that of a `HandlerEntry` in the section.
    #[inline(always)]
    pub unsafe fn at(address: usize) -> Self {
        Self(address)
    }

    /// The handler's id plus some constant of this process. Unlike the id, it takes no load.
    #[inline(always)]
    pub fn tag(self) -> usize {
        self.0 / size_of::<HandlerEntry>()
    }

    /// Remembers the line that sends the handler, unless one is known.
    #[inline(always)]
    pub fn note_site(self, site: &'static Location<'static>) {
        // SAFETY: a `Handler` is the address of a `HandlerEntry` in a section that is never unmapped
        // while its code can run.
        let entry = unsafe { &*std::ptr::with_exposed_provenance::<HandlerEntry>(self.0) };
        if entry.site.load(Ordering::Relaxed).is_null() {
            std::hint::cold_path();
            entry.site.store(std::ptr::from_ref(site).cast_mut(), Ordering::Relaxed);
        }
    }

    /// The line from which this process has sent the handler, if it has.
    pub fn site(id: usize) -> Option<&'static Location<'static>> {
        // SAFETY: it is null, or the `'static` reference that `note_site` stored.
        unsafe { table().get(id)?.site.load(Ordering::Relaxed).as_ref() }
    }

    pub fn id(self) -> usize {
        HandlerTable::get().id_of(self)
    }

    pub fn with_id(id: usize) -> Option<Self> {
        table().get(id).map(|entry| Self(std::ptr::from_ref(entry).addr()))
    }

    /// The path of the program's function or closure.
    pub fn name(id: usize) -> &'static str {
        table().get(id).map_or("(unknown)", |entry| unwrapped((entry.name)()))
    }
}

/// Finds the program's handler in the type name of one of our closures that wraps it. It is the last
/// type argument of the function that made the closure.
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
