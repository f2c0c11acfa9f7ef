//! The processes of a benchmark: the ranks that run rankwire, and those of `--peer-only`.
//!
//! MPI's thread level belongs to a process, and the MPI transport needs the slowest one. So a job
//! may have a second set of ranks, at `MPI_THREAD_SINGLE`, that run only MPI's side. The nth of one
//! set is the partner of the nth of the other, on the same host. Partners talk through a Unix
//! socket, because a wait in MPI would spin on the core that the other one is timed on.

use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rankwire::mpi::collective::SystemOperation;
use rankwire::mpi::topology::{Color, SimpleCommunicator};
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives};
use rankwire::mpi::{Threading, environment};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Outcome;
use super::mpi_side::{MpiSide, Round, SelfTimedSteps};

/// Times a round of MPI's side, as [`Round::time`] does.
pub type Timer<'a> = &'a mut dyn FnMut(Round) -> Outcome<Vec<f64>>;

/// The set of ranks that this process belongs to.
pub struct Ranks {
    pub world: SimpleCommunicator,
    /// The thread level of the processes that run MPI's side.
    pub peer_thread_level: String,
    partner: Option<Partner>,
}

// SAFETY: a communicator is a plain handle, and only the first worker of a rank calls MPI with it.
// That worker runs on the thread that initialised MPI.
#[expect(unsafe_code)]
unsafe impl Sync for Ranks {}

impl Ranks {
    /// Divides the job into its two sets, and connects the partners. Collective.
    pub fn divide(job: &SimpleCommunicator, is_peer_only: bool) -> Outcome<Self> {
        let partner = Partner::connect(job, is_peer_only)?;
        let world = job.split_by_color(Color::with_value(is_peer_only.into()));
        let mut peer_thread_level = own_thread_level().to_owned();
        match &partner {
            Some(partner) if is_peer_only => partner.send(&peer_thread_level)?,
            Some(partner) => peer_thread_level = partner.receive()?,
            None => {}
        }
        Ok(Self { world: world.expect("it has a colour"), peer_thread_level, partner })
    }

    /// Sets up MPI's side, here or in the partner, and lets `body` time it. Collective.
    pub fn with_side(&self, side: MpiSide, body: impl FnOnce(Timer<'_>) -> Outcome) -> Outcome {
        let Some(partner) = &self.partner else {
            let body = |run: SelfTimedSteps<'_>| body(&mut |round| round.time(&self.world, run));
            return side.run(&self.world, Box::new(body));
        };
        // Each barrier lets all ranks leave rankwire's waits before any of them sleeps.
        self.world.barrier();
        partner.ask::<()>(Some(side))?;
        body(&mut |round| {
            self.world.barrier();
            partner.ask(Some(round))
        })?;
        self.world.barrier();
        partner.ask(None::<Round>)
    }

    /// Runs the sides that the partner asks for, until it calls [`Self::dismiss_partner`].
    pub fn serve_partner(&self) -> Outcome {
        let partner = self.partner.as_ref().expect("a peer-only rank has one");
        while let Some(side) = partner.receive::<Option<MpiSide>>()? {
            let body = |run: SelfTimedSteps<'_>| {
                partner.send(())?;
                while let Some(round) = partner.receive::<Option<Round>>()? {
                    partner.send(round.time(&self.world, run)?)?;
                }
                Ok(())
            };
            side.run(&self.world, Box::new(body))?;
            partner.send(())?;
        }
        Ok(())
    }

    pub fn dismiss_partner(&self) -> Outcome {
        self.partner.as_ref().map_or(Ok(()), |partner| partner.send(None::<MpiSide>))
    }
}

fn own_thread_level() -> &'static str {
    match environment::threading_support() {
        Threading::Single => "MPI_THREAD_SINGLE",
        Threading::Funneled => "MPI_THREAD_FUNNELED",
        Threading::Serialized => "MPI_THREAD_SERIALIZED",
        Threading::Multiple => "MPI_THREAD_MULTIPLE",
    }
}

/// The socket to this rank's partner. A message is a line of JSON, and the two ends take turns.
struct Partner(UnixStream);

impl Partner {
    /// Returns `None` if the job has no peer-only ranks. Collective, and all ranks fail together.
    fn connect(job: &SimpleCommunicator, is_peer_only: bool) -> Outcome<Option<Self>> {
        let address = |key: u64| SocketAddr::from_abstract_name(format!("rankwire-bench-{key:x}"));
        // The key of a rank's listener, or 0 if it has none.
        let key = if is_peer_only { fastrand::u64(1..) } else { 0 };
        let listener = is_peer_only.then(|| UnixListener::bind_addr(&address(key)?)).transpose()?;
        let mut keys = vec![0; job.size() as usize];
        job.all_gather_into(&key, &mut keys[..]);
        let nth = keys[..job.rank() as usize].iter().filter(|&&key| key == 0).count();
        keys.retain(|&key| key != 0);
        let (peers, others) = (keys.len(), job.size() as usize - keys.len());
        if peers == 0 {
            return Ok(None);
        } else if peers != others {
            return Err(format!(
                "{peers} ranks have --peer-only and {others} do not. Start as many of each: \
                 `mpirun -n 2 rankwire bench : -n 2 rankwire bench --peer-only`"
            )
            .into());
        }
        let socket =
            if is_peer_only { None } else { UnixStream::connect_addr(&address(keys[nth])?).ok() };
        let (is_alone, mut alone) = (u32::from(!is_peer_only && socket.is_none()), 0);
        job.all_reduce_into(&is_alone, &mut alone, SystemOperation::sum());
        if alone > 0 {
            return Err(format!(
                "{alone} ranks cannot reach their partners. Place the nth rank with --peer-only \
                 on the same host as the nth rank without it"
            )
            .into());
        }
        let accepted = listener.map(|listener| listener.accept()).transpose()?;
        Ok(socket.or(accepted.map(|(socket, _)| socket)).map(Self))
    }

    fn send(&self, message: impl Serialize) -> Outcome {
        Ok((&self.0).write_all((serde_json::to_string(&message)? + "\n").as_bytes())?)
    }

    fn receive<T: DeserializeOwned>(&self) -> Outcome<T> {
        let mut line = String::new();
        if BufReader::new(&self.0).read_line(&mut line)? == 0 {
            return Err("this rank's partner has ended".into());
        }
        Ok(serde_json::from_str(&line)?)
    }

    fn ask<T: DeserializeOwned>(&self, message: impl Serialize) -> Outcome<T> {
        self.send(message)?;
        self.receive()
    }
}
