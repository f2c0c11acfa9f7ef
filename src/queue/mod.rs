//! A bounded queue of byte messages between the processes of a host, with or without MPI.
//!
//! ```
//! use rankwire::queue::{Queue, QueueConfig};
//!
//! let queue = Queue::create(QueueConfig::new(1 << 20))?;
//!
//! // In any process of this user that was told the token:
//! let producer = Queue::attach(queue.token())?;
//! producer.send(b"by copy")?;
//! let mut room = producer.reserve(8)?;
//! room.copy_from_slice(b"in place");
//! room.commit();
//! producer.close()?;
//!
//! assert_eq!(*queue.receive()?, *b"by copy");
//! assert_eq!(*queue.receive()?, *b"in place");
//! assert_eq!(queue.receive().unwrap_err().kind(), rankwire::ErrorKind::Closed);
//! # Ok::<(), rankwire::Error>(())
//! ```

mod api;
mod config;
mod control;
mod guards;
mod handle;
pub(crate) mod layout;
#[cfg(all(test, loom))]
mod models;
#[cfg(feature = "cuda")]
mod pin;
mod ring;
mod wait;

pub use api::Queue;
pub use config::QueueConfig;
pub use guards::{Message, Reservation};
#[cfg(feature = "cuda")]
pub use pin::Pinning;
