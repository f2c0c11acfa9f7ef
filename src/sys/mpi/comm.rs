//! MPI's life cycle, and a communicator with the collectives of start-up.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Once};
use std::thread::{self, ThreadId};
use std::time::Duration;
use std::{io, ptr};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::environment::{self, Universe};
use mpi::ffi;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AsRaw, Communicator, CommunicatorCollectives, Destination, Source};

use crate::error::{Error, Result};

/// The tag of blocking messages.
const BLOCKING_TAG: c_int = 0;
/// The lowest tag that requests may have.
pub(crate) const FIRST_FREE_TAG: u32 = 1;

/// The number of live [`Comm`]s. They may be in use on other threads, so MPI must outlast them.
static LIVE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// MPI's handle, if this thread initialised MPI for a `Comm`. The last `Comm` to close
    /// finalises it.
    static UNIVERSE: Cell<Option<ManuallyDrop<Universe>>> = const { Cell::new(None) };
}

/// A private duplicate of a communicator. MPI's default error handler makes every failure fatal.
pub(crate) struct Comm {
    // Freeing is collective, so it is never left to a drop on some error path.
    comm: ManuallyDrop<SimpleCommunicator>,
    threading: Threading,
    creator: ThreadId,
}

// SAFETY: a communicator is a plain handle. Below `MPI_THREAD_MULTIPLE`, each method checks that
// it runs on the thread that made the `Comm`. As with any MPI call, the program chooses that thread.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    /// Duplicates `MPI_COMM_WORLD`, initialising MPI unless the program has.
    pub fn world() -> Result<Self> {
        if environment::is_finalized() {
            return Err(Error::startup(
                "MPI has been finalised, and cannot start twice in one process. Repeat \
                 Runtime::run instead, or initialise MPI yourself and use Runtime::with_communicator.",
            ));
        }
        if let Some((universe, _)) = mpi::initialize_with_threading(Threading::Multiple) {
            UNIVERSE.set(Some(ManuallyDrop::new(universe)));
        }
        Ok(Self::duplicate(&SimpleCommunicator::world()))
    }

    pub fn duplicate(original: &impl Communicator) -> Self {
        let comm = original.duplicate();
        static HOOK: Once = Once::new();
        HOOK.call_once(hook_finalisation);
        // SeqCst, on all sides: these accesses are rare, and it is the simplest ordering.
        LIVE.fetch_add(1, Ordering::SeqCst);
        // SAFETY: both handles are valid. The duplicate inherits the program's handler otherwise.
        unsafe { ffi::MPI_Comm_set_errhandler(comm.as_raw(), ffi::RSMPI_ERRORS_ARE_FATAL) };
        Self {
            comm: ManuallyDrop::new(comm),
            threading: environment::threading_support(),
            creator: thread::current().id(),
        }
    }

    pub fn threading(&self) -> Threading {
        self.threading
    }

    fn is_callable(&self) -> bool {
        self.threading == Threading::Multiple || thread::current().id() == self.creator
    }

    pub(super) fn comm(&self) -> &SimpleCommunicator {
        assert!(self.is_callable(), "MPI's thread level forbids a call from this thread");
        &self.comm
    }

    pub fn rank(&self) -> usize {
        self.comm().rank() as usize
    }

    pub fn ranks(&self) -> usize {
        self.comm().size() as usize
    }

    /// Returns the lowest rank on this rank's host.
    pub fn first_on_host(&self) -> usize {
        let rank = self.comm().rank();
        let mut first = rank;
        self.comm().split_shared(rank).all_reduce_into(&rank, &mut first, SystemOperation::min());
        first as usize
    }

    pub fn sum_into(&self, mine: &[u64], sums: &mut [u64]) {
        self.comm().all_reduce_into(mine, sums, SystemOperation::sum());
    }

    pub fn all_gather(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        let mut counts = vec![0; self.ranks()];
        self.comm().all_gather_into(&(mine.len() as c_int), &mut counts[..]);
        receive_parts(&counts, |parts| self.comm().all_gather_varcount_into(mine, parts))
    }

    pub fn all_to_all(&self, to_each: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let sent: Vec<_> = to_each.iter().map(|part| part.len() as c_int).collect();
        let mut counts = vec![0; self.ranks()];
        self.comm().all_to_all_into(&sent[..], &mut counts[..]);
        let bytes = to_each.concat();
        let outgoing = Partition::new(&bytes[..], &sent[..], offsets(&sent));
        receive_parts(&counts, |parts| self.comm().all_to_all_varcount_into(&outgoing, parts))
    }

    pub fn send(&self, to: usize, bytes: &[u8]) {
        self.comm().process_at_rank(to as c_int).send_with_tag(bytes, BLOCKING_TAG);
    }

    pub fn receive(&self, from: usize) -> Vec<u8> {
        self.comm().process_at_rank(from as c_int).receive_vec_with_tag(BLOCKING_TAG).0
    }

    /// Collective. Frees the communicator, and with the last one finalises MPI if it was
    /// initialised here.
    pub fn close(self) {
        assert!(self.is_callable(), "MPI's thread level forbids a call from this thread");
        drop(ManuallyDrop::into_inner(self.comm));
        if LIVE.fetch_sub(1, Ordering::SeqCst) == 1 {
            drop(UNIVERSE.take().map(ManuallyDrop::into_inner));
        }
    }
}

/// Makes `MPI_Finalize` abort the job while a `Comm` is live. It can tell because `MPI_Finalize`
/// first deletes the attributes of `MPI_COMM_SELF`, while MPI still works.
fn hook_finalisation() {
    unsafe extern "C" fn on_delete(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
    ) -> c_int {
        if LIVE.load(Ordering::SeqCst) > 0 {
            eprintln!(
                "rankwire: aborting the job: MPI is being finalised under a live Runtime. Finish the Runtime first."
            );
            abort(None);
        }
        0
    }
    unsafe extern "C" fn on_copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        copies: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a place for the answer.
        unsafe { *copies = 0 };
        0
    }
    let mut key = 0;
    // SAFETY: the callbacks have MPI's signatures, and ignore the null pointers.
    unsafe {
        ffi::MPI_Comm_create_keyval(Some(on_copy), Some(on_delete), &mut key, ptr::null_mut());
        ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, ptr::null_mut());
    }
}

/// Waits a moment for the launcher to read this process's output. MPICH's drops what is still in the
/// pipes when it hears of an abort, and that is the message which gives the cause.
fn let_output_be_read() {
    let has_unread = |pipe| rustix::io::ioctl_fionread(pipe).is_ok_and(|bytes| bytes > 0);
    let (stdout, stderr) = (io::stdout(), io::stderr());
    for _ in (0..500).take_while(|_| has_unread(stdout.as_fd()) || has_unread(stderr.as_fd())) {
        thread::sleep(Duration::from_millis(1));
    }
}

/// Ends the job. Where this thread may not call MPI, it ends the process, and the launcher does the
/// rest.
pub(crate) fn abort(comm: Option<&Comm>) -> ! {
    static FIRST: Mutex<()> = Mutex::new(());
    let _first = FIRST.lock();
    let_output_be_read();
    // SAFETY: `_exit` is always sound. It runs no exit handlers, which could wait for other ranks.
    let exit = || unsafe { libc::_exit(1) };
    // This thread ends the process if MPI_Abort waits for a lock that another thread holds.
    let timer = thread::Builder::new().spawn(move || {
        thread::sleep(Duration::from_secs(3));
        exit()
    });
    if timer.is_ok() && comm.is_some_and(Comm::is_callable) {
        SimpleCommunicator::world().abort(1);
    }
    exit()
}

type Parts<'a> = PartitionMut<'a, [u8], &'a [c_int], Vec<c_int>>;

fn receive_parts(counts: &[c_int], receive: impl FnOnce(&mut Parts<'_>)) -> Vec<Vec<u8>> {
    let mut bytes = vec![0u8; counts.iter().map(|&count| count as usize).sum()];
    receive(&mut PartitionMut::new(&mut bytes[..], counts, offsets(counts)));
    let mut rest = &bytes[..];
    counts
        .iter()
        .map(|&count| rest.split_off(..count as usize).expect("counted").to_vec())
        .collect()
}

fn offsets(counts: &[c_int]) -> Vec<c_int> {
    counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count))).collect()
}
