//! One wave of a barrier in a hierarchical job: one with several hosts, and several workers on some.
//!
//! The counts are summed inside each host, then among one leader for each host, and the total goes
//! back down: see [`hierarchy`]. Every other collective follows the butterfly among all workers, which
//! fixes the order of its values and spreads its data over all lanes.
//!
//! # Mismatches
//!
//! Workers in different kinds of barrier meet in the wave, whose messages name the kind and carry an
//! error in place of the sum. But a worker in a wave and one in a butterfly have different peers. Three
//! rules make them meet, and none needs a timer or a further round:
//!
//! 1. **A worker in a butterfly sends to a peer before it waits for that peer.** A swap does so anyway.
//!    In a hierarchical job, the receiver of a fold sends its header for this purpose.
//! 2. **A worker in a wave that has a butterfly's message leaves the wave, and joins the butterfly**
//!    with the error. Such a message proves a mismatch: the worker has read all those of its earlier
//!    collectives, and those of later ones are held back by their epoch. By the first rule, whoever is
//!    waited for joins, so the butterfly completes and tells everyone. No worker has completed the
//!    wave, since that takes all of them. If the message is of a team with other rounds, all
//!    collectives fail instead.
//! 3. **A wave's messages have their own topic, and carry their epoch.** So no butterfly reads those
//!    that an abandoned wave leaves behind, and the next wave drops them.

use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::operation::Operation;
use super::rounds::Rounds;
use super::team::Team;
use crate::call::cannot_decode;
use crate::error::{Result, WireError};
use crate::metrics::Awaited;
use crate::protocol::butterfly::Stage;
use crate::protocol::quiescence::Tally;
use crate::protocol::{codec, hierarchy};
use crate::worker::Worker;

/// One message of a wave. It leaves out the team and the type, so that it fits in a fast box.
#[derive(Serialize, Deserialize)]
struct WaveMessage {
    epoch: u64,
    operation: Operation,
    detail: u64,
    /// The sum over the workers that the sender has heard of, or the first error among them.
    sum: Result<Tally, WireError>,
}

/// Returns the sum of all workers' tallies. The caller has entered the collective.
#[inline(never)]
pub(super) fn sum_by_host(
    w: &Worker,
    operation: Operation,
    detail: u64,
    own: Tally,
) -> Result<Tally> {
    let (everyone, epoch) = (Team::everyone(w), w.flags().epoch());
    let rounds = Rounds::new(Channel::new(w, &everyone, operation), detail);
    let mut sum = Ok(own);
    for step in hierarchy::steps(&w.shared().local.hosts, w.shape(), w.id()) {
        if step.sends {
            let sum = sum.as_ref().copied().map_err(WireError::from);
            let ours = WaveMessage { epoch, operation, detail, sum };
            w.send_wave_message(step.peer, |message| {
                codec::encode(&ours, message).expect("plain data")
            });
        }
        if step.receives {
            let Some(theirs) = receive(w, operation, step.peer)? else {
                return Err(rounds.join_after_mismatch());
            };
            sum = sum.and_then(|ours| {
                let tally = theirs.sum?;
                rounds.check_peer(step.peer, theirs.operation, theirs.detail)?;
                Ok(if step.stage == Stage::Unfold { tally } else { ours.plus(tally) })
            });
        }
    }
    w.flush_messages(operation.name())?;
    sum
}

/// Waits for `peer`'s next message of this epoch. Returns `None` if a butterfly's message has come.
fn receive(w: &Worker, operation: Operation, peer: usize) -> Result<Option<WaveMessage>> {
    let awaited = Awaited::Collective(operation.name(), Some(peer));
    while let Some(message) =
        w.recv_wave_message(awaited, peer, codec::from_bytes::<WaveMessage>)?
    {
        let message = message.map_err(|error| cannot_decode(w, "barrier's wave", error))?;
        if message.epoch == w.flags().epoch() {
            return Ok(Some(message));
        }
    }
    Ok(None)
}
