//! The topics of collectives' messages. A message's first byte names its topic.

/// A stream of collectives' messages. A receive for one topic passes over the other's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Topic {
    /// The butterfly's rounds.
    Main,
    /// The waves of a hierarchical barrier.
    Wave,
    /// The pieces that a large collective sends after its rounds.
    Piece,
}

impl Topic {
    /// Begins a message of this topic in an empty vector.
    #[inline]
    pub fn begin(self, message: &mut Vec<u8>) {
        message.push(self as u8);
    }

    #[inline]
    pub fn carries(self, message: &[u8]) -> bool {
        message.first() == Some(&(self as u8))
    }

    /// Returns what follows the topic in a message.
    #[inline]
    pub fn payload(message: &[u8]) -> &[u8] {
        &message[1..]
    }
}
