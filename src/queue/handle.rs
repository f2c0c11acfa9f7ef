//! A process's handle to a queue: its file, its mappings, and its mark, which is a file lock that
//! shows the process to be alive.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use super::control::{Control, HandleId, Slot};
use super::layout::{
    CONTROL_OFFSET, FormatError, Geometry, HEADER_BYTES, Header, MAX_HANDLES, Record, SLOT_BYTES,
    SLOTS_OFFSET,
};
use super::ring::{Claim, Ring};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::copy::prefetch_for_write;
use crate::sys::limits::has_strict_overcommit;
use crate::sys::mapping::Mapping;
use crate::sys::process;

const _: () = {
    assert!(HEADER_BYTES <= CONTROL_OFFSET && CONTROL_OFFSET.is_multiple_of(align_of::<Control>()));
    assert!(
        CONTROL_OFFSET + size_of::<Control>() <= SLOTS_OFFSET && size_of::<Slot>() == SLOT_BYTES
    );
};

const PREFIX: &str = "rankwire-queue-";

/// One attachment to a queue, which a `Queue` and its clones share.
pub(crate) struct Handle {
    data: Mapping,
    /// The mapping of the control words and slots. It alone keeps our mark, so a child of `fork`,
    /// which gets no mapping, cannot keep the mark for us.
    control: Mapping,
    /// The queue's file, by which other processes find the queue, and we see their marks. It is
    /// read-only, since safe code can borrow it, and must not write to a message that is being read.
    pub(super) file: File,
    me: HandleId,
    pub(super) geometry: Geometry,
    /// The file's name, and the creator's process id as a hint for the search.
    pub(super) token: String,
}

impl Handle {
    pub(super) fn create(geometry: Geometry) -> Result<Self> {
        let create = || {
            let id = process::random_id()?;
            let file = process::create_file(&file_name(id), geometry.file_len())?;
            file.write_all_at(&Header { id, geometry }.encode(), 0)?;
            let handle = Self::join(file, geometry, own_token(id))?;
            if has_strict_overcommit() {
                handle.control.populate(0, geometry.control_len())?;
                handle.data.populate(0, geometry.data_len())?;
            }
            Ok(handle)
        };
        let handle = create().map_err(|error| {
            let bytes = geometry.limits.bytes;
            let cause = explain(&error);
            Error::new(ErrorKind::Queue, format!("cannot create a queue of {bytes} bytes: {cause}"))
        })?;
        handle.ring().format();
        Ok(handle)
    }

    pub(super) fn open(token: &str) -> Result<Self> {
        let error_from = |cause: &dyn Display| {
            Error::new(ErrorKind::Queue, format!("cannot attach to {token:?}: {cause}"))
        };
        let failed = |error| error_from(&explain(&error));
        let (id, likely) = parse(token).ok_or_else(|| {
            error_from(&"it is not a queue's token. Pass what Queue::token gave.")
        })?;
        let file = process::find_file(&file_name(id), likely).map_err(failed)?.ok_or_else(|| {
            error_from(
                &"no process of this user has that queue. It ends with its last handle, so keep one \
                  until all have attached. Its holder must run on this host, and show in /proc.",
            )
        })?;
        Self::open_file(file, Some((id, token.trim())), error_from)
    }

    pub(super) fn open_fd(fd: BorrowedFd<'_>) -> Result<Self> {
        let error_from = |cause: &dyn Display| {
            Error::new(ErrorKind::Queue, format!("cannot attach to that descriptor: {cause}"))
        };
        // Only a memory file has seals, and opening a pipe or a device again has effects.
        if !process::has_fixed_size(fd) {
            return Err(error_from(&FormatError::NotAQueue));
        }
        let file = process::reopen(fd).map_err(|error| error_from(&explain(&error)))?;
        Self::open_file(file, None, error_from)
    }

    /// Checks a queue's file, and joins it. `sought` is the id and the token that led to it, if any.
    fn open_file(
        file: File,
        sought: Option<(u128, &str)>,
        error_from: impl Fn(&dyn Display) -> Error,
    ) -> Result<Self> {
        let failed = |error| error_from(&explain(&error));
        // The seals are checked before the length is read, so that it cannot change afterwards.
        let fixed = process::has_fixed_size(&file);
        let len = file.metadata().map_err(failed)?.len();
        let mut start = [0; HEADER_BYTES];
        let read = file.read_at(&mut start, 0).map_err(failed)?;
        let header = Header::decode(&start[..read], len).map_err(|error| error_from(&error))?;
        if !fixed || sought.is_some_and(|(id, _)| id != header.id) {
            return Err(error_from(&FormatError::NotAQueue));
        }
        let token = sought.map_or_else(|| own_token(header.id), |(_, token)| token.to_owned());
        let handle = Self::join(file, header.geometry, token).map_err(failed)?;
        let ring = handle.ring();
        ring.control
            .is_closed()
            .and_then(|_| ring.evict_previous_owner())
            .map_err(|error| error_from(&error))?;
        Ok(handle)
    }

    /// Maps the file, and takes an id that no live handle has.
    fn join(file: File, geometry: Geometry, token: String) -> io::Result<Self> {
        let data = Mapping::shared(&file, geometry.data_offset(), geometry.data_len())?;
        let marked = process::reopen(&file)?;
        let control = Mapping::shared(&marked, 0, geometry.control_len())?;
        for _ in 0..MAX_HANDLES {
            let me = control_of(&control).next_handle_id();
            if process::try_mark(&marked, me.owner)? {
                drop(marked);
                let file = process::reopen_read_only(file)?;
                // An emulation of Linux may drop the mark here, and others would then evict us.
                if !process::is_marked(&file, me.owner)? {
                    return Err(io::Error::other("this kernel drops the locks of a mapped file"));
                }
                return Ok(Self { data, control, file, me, geometry, token });
            }
        }
        Err(io::Error::other(format!("it has {MAX_HANDLES} handles already")))
    }

    #[inline]
    pub(super) fn ring(&self) -> Ring<'_> {
        let count = self.geometry.slots;
        let slots = self.control.at(SLOTS_OFFSET, count * SLOT_BYTES);
        // SAFETY: as in `control_of`.
        let slots = unsafe { std::slice::from_raw_parts(slots.cast().as_ptr(), count) };
        Ring { control: control_of(&self.control), slots, geometry: &self.geometry, me: self.me }
    }

    /// Returns true if the handle `owner` is alive, and also in doubt, since taking a slot from a
    /// live one would be unsound.
    pub(super) fn is_alive(&self, owner: u32) -> bool {
        owner == self.me.owner || process::is_marked(&self.file, owner).unwrap_or(true)
    }

    #[inline]
    pub(super) fn bytes(&self, record: Record) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.data.at(record.offset, record.len), record.len)
    }

    /// Prefetches the cache lines that the small messages after `claim` go to. A reader had them
    /// last, so each commit would otherwise wait for them.
    #[inline]
    pub(super) fn prefetch_after(&self, claim: Claim) {
        const AHEAD: usize = 8;
        prefetch_for_write(
            std::ptr::from_ref(self.ring().slot(claim.ticket + AHEAD as u64)).cast(),
        );
        prefetch_for_write(self.bytes(claim.record).cast::<u8>().as_ptr().wrapping_add(AHEAD * 64));
    }

    /// The whole pages in which every message lies. They stay mapped for as long as `self` lives.
    #[cfg(feature = "cuda")]
    pub(super) fn data(&self) -> NonNull<[u8]> {
        self.bytes(Record { offset: 0, len: self.geometry.data_len() })
    }
}

#[inline]
fn control_of(mapping: &Mapping) -> &Control {
    // SAFETY: the range is mapped and aligned, and the file cannot shrink. The type holds only
    // atomics, for which any bits are valid, and which other processes may change.
    unsafe { mapping.at(CONTROL_OFFSET, size_of::<Control>()).cast().as_ref() }
}

fn file_name(id: u128) -> String {
    format!("{PREFIX}{id:032x}")
}

/// The token that sends a search to this process first.
fn own_token(id: u128) -> String {
    format!("{}-{}", file_name(id), std::process::id())
}

/// Splits a token into the queue's id and its creator's process id.
fn parse(token: &str) -> Option<(u128, u32)> {
    let (id, pid) = token.trim().strip_prefix(PREFIX)?.split_once('-')?;
    Some((u128::from_str_radix(id, 16).ok().filter(|_| id.len() == 32)?, pid.parse().ok()?))
}

/// Formats an error of the system, with a cure if one is known.
fn explain(error: &io::Error) -> String {
    let cure = match error.raw_os_error() {
        Some(libc::EMFILE) => ". Raise ulimit -n.",
        Some(libc::ENOMEM) => ". Raise ulimit -v, or make the queue smaller.",
        Some(libc::ENOENT) => ". Mount /proc.",
        _ => "",
    };
    format!("{error}{cure}")
}
