//! The identity of the executable or shared object that holds an address.

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hasher};
use std::slice;

const NT_GNU_BUILD_ID: usize = 3;

struct Search {
    address: u64,
    identity: u64,
}

/// Returns a hash of the object's GNU build id or, if it has none, of its code and constants.
pub(crate) fn of_object_at(address: usize) -> u64 {
    let mut search = Search { address: address as u64, identity: 0 };
    // SAFETY: `visit` has the signature of the callback, and `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.identity
}

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid `info`, and the pointer that it was given above.
    let (info, search) = unsafe { (&*info, &mut *search.cast::<Search>()) };
    // SAFETY: the loader states how many headers there are.
    let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    let start = |header: &libc::Elf64_Phdr| info.dlpi_addr.wrapping_add(header.p_vaddr);
    let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
    if !of_type(libc::PT_LOAD)
        .any(|header| search.address.wrapping_sub(start(header)) < header.p_memsz)
    {
        return 0;
    }

    // SAFETY: used only on notes and read-only segments, which are mapped and do not change.
    let bytes = |header| unsafe {
        slice::from_raw_parts(start(header) as *const u8, header.p_filesz as usize)
    };
    let mut hasher = DefaultHasher::new();
    match of_type(libc::PT_NOTE).find_map(|header| find_build_id(bytes(header))) {
        Some(id) => hasher.write(id),
        None => of_type(libc::PT_LOAD)
            .filter(|header| header.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R)
            .for_each(|header| hasher.write(bytes(header))),
    }
    search.identity = hasher.finish();
    1
}

fn find_build_id(mut notes: &[u8]) -> Option<&[u8]> {
    loop {
        let header: [u32; 3] = bytemuck::pod_read_unaligned(notes.split_off(..12)?);
        let [name_len, value_len, kind] = header.map(|word| word as usize);
        let name = notes.split_off(..name_len.next_multiple_of(4))?;
        let value = notes.split_off(..value_len.next_multiple_of(4))?;
        if kind == NT_GNU_BUILD_ID && name == b"GNU\0" {
            return Some(value);
        }
    }
}
