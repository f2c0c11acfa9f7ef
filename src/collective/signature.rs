//! The description of a collective, on which all members must agree.
//!
//! Every message of the rounds starts with it. It is packed by hand, so that a small message fits in one
//! cache line:
//!
//! ```text
//! operation:u8 has_length:u8 team:u64 detail:u64 type_hash:u64 [length:u64]
//! ```

use super::operation::Operation;
use super::team::TeamId;
use crate::protocol::codec::{CodecError, take_array};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Signature {
    pub operation: Operation,
    pub team: TeamId,
    /// The root or the state, where the operation has one.
    pub detail: u64,
    pub type_hash: u64,
    /// The length of a reduction's slice, or a hash of its counts.
    pub length: Option<u64>,
}

impl Signature {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend([self.operation as u8, self.length.is_some().into()]);
        for word in [self.team.0, self.detail, self.type_hash].into_iter().chain(self.length) {
            out.extend(word.to_le_bytes());
        }
    }

    #[inline]
    pub fn read(input: &mut &[u8]) -> Result<Self, CodecError> {
        let [operation, has_length] = take_array(input)?;
        let operation = Operation::from_number(operation)
            .ok_or_else(|| CodecError::new("there is no such operation"))?;
        let mut word = || take_array(input).map(u64::from_le_bytes);
        let (team, detail, type_hash) = (TeamId(word()?), word()?, word()?);
        let length = (has_length != 0).then(word).transpose()?;
        Ok(Self { operation, team, detail, type_hash, length })
    }

    /// Says how `theirs` differs, in words that follow its operation's name. `type_name` is this one's.
    pub fn difference(self, theirs: Self, type_name: &str) -> String {
        match self.operation {
            _ if self.team != theirs.team => " on another team".to_owned(),
            operation if operation != theirs.operation => String::new(),
            _ if self.type_hash != theirs.type_hash => {
                format!(" with another type than {type_name}")
            }
            Operation::ReduceScatterUneven => " with other counts".to_owned(),
            _ if let Some((ours, theirs)) = self.length.zip(theirs.length)
                && ours != theirs =>
            {
                format!(" with length {theirs}, not {ours}")
            }
            Operation::NewGroup => " with another configuration".to_owned(),
            Operation::IntoInner => " with another state".to_owned(),
            _ => format!(" with root {}, not {}", theirs.detail, self.detail),
        }
    }
}
