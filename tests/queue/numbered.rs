//! Messages whose length and every byte follow from their writer and their number.

use std::collections::HashMap;

use rankwire::queue::Queue;

pub const LONGEST: usize = 8 + 299;

pub fn id(writer: u64, nth: u64) -> u64 {
    writer << 32 | nth
}

pub fn make(writer: u64, nth: u64) -> Vec<u8> {
    let mut message = vec![(writer + nth) as u8; 8 + (nth * 37 % 300) as usize];
    message[..8].copy_from_slice(&id(writer, nth).to_le_bytes());
    message
}

/// What one reader has last had from each writer.
#[derive(Default)]
pub struct Order(HashMap<u64, u64>);

impl Order {
    /// Returns the id of a message that is intact and in order.
    pub fn check(&mut self, message: &[u8]) -> u64 {
        let id = u64::from_le_bytes(*message.first_chunk().unwrap());
        let (writer, nth) = (id >> 32, id & 0xffff_ffff);
        assert_eq!(message, make(writer, nth));
        assert!(self.0.insert(writer, nth) < Some(nth), "{nth} of writer {writer} came late");
        id
    }
}

/// Writes and reads without ever sleeping, so that a signal finds it in the middle of something.
pub struct Churn {
    writer: u64,
    sent: u64,
    pub order: Order,
}

impl Churn {
    pub fn new(writer: u64) -> Self {
        Self { writer, sent: 0, order: Order::default() }
    }

    pub fn step(&mut self, queue: &Queue) -> rankwire::Result<()> {
        self.sent += u64::from(queue.try_send(&make(self.writer, self.sent))?);
        if let Some(message) = queue.try_receive()? {
            self.order.check(&message);
        }
        Ok(())
    }
}
