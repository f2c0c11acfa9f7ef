//! The kinds of collective, and their names in errors and stall reports.

use serde::{Deserialize, Serialize};

macro_rules! operations {
    ($($operation:ident $name:literal,)*) => {
        /// The kind of collective that a worker has entered.
        #[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) enum Operation { $($operation,)* }

        impl Operation {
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
}
