//! Multicast groups. Workers hand their requests to their rank's service thread, which queues them
//! and transfers the messages.
//!
//! Each file uses only those before it in this order:
//!
//! | File | Job |
//! | --- | --- |
//! | `config` | A group's configuration, and checking it |
//! | `table` | The service thread's state for each group, and how a group ends |
//! | `transfer` | Moving one message's blocks |
//! | `member` | Matching messages with sends, receives and subscriptions |
//! | `group` | The workers' interface |

mod config;
mod group;
mod member;
mod table;
mod transfer;

pub use config::GroupConfig;
pub use group::Group;
pub(crate) use table::report_failure;
