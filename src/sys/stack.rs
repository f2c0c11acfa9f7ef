//! How large the stacks of new threads are.

use std::mem::MaybeUninit;

use rustix::process::{Resource, getpid, getrlimit};

use super::limits::{HostSizes, has_strict_overcommit, host_sizes};

/// A main thread's usual stack.
const MIN_BYTES: usize = 8 << 20;
/// The size that stands in for `ulimit -s unlimited`. Only the pages that a thread touches take
/// memory.
const UNLIMITED_BYTES: usize = 1 << 30;

/// Returns the smallest stack that a thread gets by default: 8 MiB, or `RUST_MIN_STACK` if that is
/// more.
pub(crate) fn min_bytes() -> usize {
    let wanted = std::env::var("RUST_MIN_STACK").ok().and_then(|text| text.parse().ok());
    wanted.unwrap_or(0).max(MIN_BYTES)
}

/// Returns the default stack size for up to `threads` threads that run the program's code: the
/// larger of `ulimit -s` and the calling thread's, as far as the host has room for them.
pub(crate) fn default_bytes(threads: usize) -> usize {
    let or_unlimited = |bytes: Option<usize>| bytes.unwrap_or(UNLIMITED_BYTES);
    let wanted = or_unlimited(limit(Resource::Stack)).max(or_unlimited(of_this_thread()));
    // By default, Linux refuses a single mapping that is larger than the host's memory.
    let HostSizes { memory, swap, .. } = host_sizes();
    let room = (address_space() / 4 / threads).min((memory + swap) / 2);
    wanted.min(room).max(min_bytes())
}

/// Returns the size of the calling thread's stack, or `None` if it is unlimited.
pub(crate) fn of_this_thread() -> Option<usize> {
    let (mut attributes, mut bytes) = (MaybeUninit::uninit(), 0);
    // The main thread's stack grows on demand, up to the limit.
    if rustix::thread::gettid() == getpid() {
        return limit(Resource::Stack);
    }
    // SAFETY: the attributes are used, and then destroyed, only if the first call filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return limit(Resource::Stack);
        }
        libc::pthread_attr_getstacksize(attributes.as_ptr(), &mut bytes);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(bytes)
}

/// Returns the private address space that this process may reserve without using it.
fn address_space() -> usize {
    // Under strict overcommit, a whole stack is charged to a limit that all processes share.
    if has_strict_overcommit() {
        return 0;
    }
    [Resource::As, Resource::Data].into_iter().filter_map(limit).min().unwrap_or(usize::MAX)
}

fn limit(resource: Resource) -> Option<usize> {
    getrlimit(resource).current.map(|bytes| bytes as usize)
}
