//! A group's configuration, as the program gives it and as the service threads get it.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::protocol::multicast::Schedule;

const DEFAULT_BLOCK_BYTES: usize = 1 << 20;
/// What takes the default's place where no member passes blocks on. Small blocks then gain nothing, and
/// each costs several messages.
const UNRELAYED_BLOCK_BYTES: usize = 16 << 20;

/// What [`Worker::group`](crate::Worker::group) makes a group from.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// let even_ranks = rankwire::GroupConfig::new((0..w.ranks()).step_by(2)).root(0).block_bytes(1 << 20);
/// let group = w.group::<f32>(even_ranks)?;
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct GroupConfig {
    members: Vec<usize>,
    root: Option<usize>,
    block_bytes: usize,
    schedule: Schedule,
}

impl GroupConfig {
    /// Configures a group of these ranks. Their order, from the root on, is their order in the
    /// schedule.
    pub fn new(members: impl IntoIterator<Item = usize>) -> Self {
        Self {
            members: members.into_iter().collect(),
            root: None,
            block_bytes: DEFAULT_BLOCK_BYTES,
            schedule: Schedule::default(),
        }
    }

    /// Sets the rank that sends (default the first member).
    pub fn root(self, rank: usize) -> Self {
        Self { root: Some(rank), ..self }
    }

    /// Sets how many bytes a member receives before it can pass them on (default 1 MiB). If no member
    /// passes any on, blocks of the default size are merged.
    pub fn block_bytes(self, block_bytes: usize) -> Self {
        Self { block_bytes, ..self }
    }

    /// Sets how the blocks spread (default [`Schedule::BinomialPipeline`]).
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Checks the configuration against a job of `ranks` ranks, and gives the group its `id`.
    pub(crate) fn validate(&self, id: u64, ranks: usize) -> Result<GroupSpec> {
        let refuse =
            |why: String| Err(Error::new(ErrorKind::Usage, format!("cannot make a group: {why}")));
        let mut sorted = self.members.clone();
        sorted.sort_unstable();
        if let Some(twice) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return refuse(format!("rank {} is listed twice", twice[0]));
        }
        let root =
            self.root.map_or(Some(0), |root| self.members.iter().position(|&rank| rank == root));
        match (sorted.last(), root) {
            (None, _) => refuse("it has no members".to_owned()),
            (Some(last), _) if *last >= ranks => {
                refuse(format!("there is no rank {last}: the job has {ranks}"))
            }
            (_, None) => refuse(format!("its root is not among its members {:?}", self.members)),
            _ if self.block_bytes == 0 => refuse("its block size is 0".to_owned()),
            (_, Some(root)) => {
                let ranks = [&self.members[root..], &self.members[..root]].concat();
                let is_relayed = ranks.len() > 2 && self.schedule != Schedule::Sequential;
                let block_bytes = match self.block_bytes {
                    DEFAULT_BLOCK_BYTES if !is_relayed => UNRELAYED_BLOCK_BYTES,
                    other => other,
                };
                Ok(GroupSpec { id, ranks, block_bytes, schedule: self.schedule })
            }
        }
    }
}

/// A group's checked configuration.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GroupSpec {
    pub(super) id: u64,
    /// The members in the schedule's order, with the root first.
    pub(super) ranks: Vec<usize>,
    pub(super) block_bytes: usize,
    #[serde(with = "ScheduleName")]
    pub(super) schedule: Schedule,
}

/// A private copy of [`Schedule`] for serde, so that the order of its variants is no public format.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Schedule")]
enum ScheduleName {
    Sequential,
    Chain,
    BinomialTree,
    BinomialPipeline,
}
