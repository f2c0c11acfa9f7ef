//! A wrapper for the serde types that the wire's own format cannot carry.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use crate::protocol::message_pack;

/// A value that travels as MessagePack, with the names of its fields and variants.
///
/// It carries what calls and collectives otherwise refuse: `serde_json::Value`, and types with `tag`,
/// `untagged`, `flatten` or `skip_serializing_if`. It is slower, so wrap only the part that needs it.
///
/// ```
/// use rankwire::SelfDescribing;
/// use serde_json::{Value, json};
///
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// let count = |_: &_, job: SelfDescribing<Value>| job["steps"].as_u64();
/// assert_eq!(w.call(0, count, SelfDescribing(json!({ "steps": 3 }))).wait()?, Some(3));
/// # Ok(()) }).unwrap();
/// ```
///
/// It is an error if the value has more than 500 levels, is too deep for the stack, or has a `Some`
/// directly around `None`, `()` or a JSON null. A 128-bit integer inside a `tag`, `untagged` or `flatten`
/// type cannot be decoded, nor can a unit struct inside an `untagged` one. A text format, such as JSON,
/// gets the value as if it were not wrapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SelfDescribing<T>(pub T);

impl<T> Deref for SelfDescribing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for SelfDescribing<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Serialize> Serialize for SelfDescribing<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return self.0.serialize(serializer);
        }
        serializer.serialize_bytes(&message_pack::to_bytes(&self.0).map_err(ser::Error::custom)?)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for SelfDescribing<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return T::deserialize(deserializer).map(Self);
        }
        deserializer.deserialize_bytes(Packed(PhantomData)).map(Self)
    }
}

struct Packed<T>(PhantomData<T>);

impl<T: DeserializeOwned> Visitor<'_> for Packed<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the bytes of a MessagePack value")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<T, E> {
        message_pack::from_bytes(bytes).map_err(E::custom)
    }
}
