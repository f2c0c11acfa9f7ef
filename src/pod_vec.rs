//! A `#[serde(with)]` module that copies a vector of plain data whole.
//!
//! A vector of numbers that is an argument, a reply or a collective's value is copied whole anyway.
//! Inside a struct or a tuple, serde passes it item by item, unless its field is marked:
//!
//! ```
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Layer {
//!     name: String,
//!     #[serde(with = "rankwire::pod_vec")]
//!     weights: Vec<f32>,
//! }
//!
//! # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
//! let layers = w.all_gather(Layer { name: "input".into(), weights: vec![0.5; 1000] })?;
//! assert_eq!(layers[1].weights[999], 0.5);
//! # Ok(()) }).unwrap();
//! ```
//!
//! A text format, such as JSON, still gets a list of items. Any other gets their little-endian bytes.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::protocol::codec::numbers;

/// Writes the items as one string of bytes.
pub fn serialize<T: Pod + Serialize, S: Serializer>(
    items: &[T],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    const { assert!(size_of::<T>() > 0, "pod_vec needs items that have a size") };
    if serializer.is_human_readable() {
        items.serialize(serializer)
    } else {
        serializer.serialize_bytes(bytemuck::cast_slice(items))
    }
}

/// Reads what [`serialize`] has written.
pub fn deserialize<'de, T: Pod + Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    if deserializer.is_human_readable() {
        Vec::deserialize(deserializer)
    } else {
        deserializer.deserialize_byte_buf(Items(PhantomData))
    }
}

struct Items<T>(PhantomData<T>);

impl<T: Pod> Visitor<'_> for Items<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the bytes of whole items of {} bytes", size_of::<T>())
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Vec<T>, E> {
        if !bytes.len().is_multiple_of(size_of::<T>()) {
            return Err(E::invalid_length(bytes.len(), &self));
        }
        Ok(numbers::copy_of(bytes))
    }
}
