//! The kinds of collective, and their names in errors and stall reports.

use serde::{Deserialize, Serialize};

macro_rules! operations {
    ($($operation:ident $name:literal,)*) => {
        /// The kind of collective that a worker has entered.
        #[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) enum Operation { $($operation,)* }

        impl Operation {
            /// Returns the operation whose `as u8` is `number`.
            pub fn from_number(number: u8) -> Option<Self> {
                [$(Self::$operation,)*].get(usize::from(number)).copied()
            }

            pub fn name(self) -> &'static str {
                match self { $(Self::$operation => $name,)* }
            }
        }
    };
}

operations! {
    Barrier "barrier",
    EndOfBody "the barrier at the end of the body",
    Finish "Runtime::finish",
    NewState "state",
    NewRankState "rank_state",
    IntoInner "into_inner",
    NewGroup "group",
    Sync "sync",
    Split "split",
    Broadcast "broadcast",
    Reduce "reduce",
    AllReduce "all_reduce",
    AllReduceSlice "all_reduce_slice",
    Scan "scan",
    ExclusiveScan "exclusive_scan",
    Gather "gather",
    AllGather "all_gather",
    Scatter "scatter",
    AllToAll "all_to_all",
    ReduceSlice "reduce_slice",
    ReduceScatterSlice "reduce_scatter_slice",
    ReduceScatterUneven "reduce_scatter_uneven",
    BroadcastSlice "broadcast_slice",
    GatherSlice "gather_slice",
    GatherUneven "gather_uneven",
    AllGatherSlice "all_gather_slice",
    AllGatherUneven "all_gather_uneven",
    ScatterSlice "scatter_slice",
    ScatterUneven "scatter_uneven",
    AllToAllSlice "all_to_all_slice",
    AllToAllUneven "all_to_all_uneven",
}

impl Operation {
    /// Whether it copies each part to all members, and not to one.
    pub fn moves_to_all(self) -> bool {
        use Operation::*;
        matches!(
            self,
            Split | Broadcast | AllGather | BroadcastSlice | AllGatherSlice | AllGatherUneven
        )
    }

    /// Whether its data is one array, and not a part for each member.
    pub fn has_one_array(self) -> bool {
        use Operation::*;
        matches!(self, Broadcast | BroadcastSlice | ReduceSlice | AllReduceSlice)
    }
}
