//! Some of a batch's messages, combined.

use crate::reduce::{Reducer, Shares};

const COUNT_BYTES: usize = size_of::<u64>();

#[derive(Default)]
pub(super) struct Partial {
    pub messages: usize,
    /// Empty while there are no messages.
    pub values: Vec<u8>,
}

impl Partial {
    /// Takes in `values`, which combine `messages` messages.
    pub fn absorb(&mut self, reducer: Reducer, values: &[u8], messages: usize) {
        match (self.messages, messages) {
            (_, 0) => {}
            (0, _) => self.values = values.to_vec(),
            (own, theirs) => {
                reducer.combine(&mut self.values, None, values, Shares { own, theirs })
            }
        }
        self.messages += messages;
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.values.extend((self.messages as u64).to_le_bytes());
        self.values
    }

    /// `None` unless `bytes` came from a batch whose messages have `message_bytes`.
    pub fn from_bytes(mut bytes: Vec<u8>, message_bytes: usize) -> Option<Self> {
        let messages = u64::from_le_bytes(*bytes.last_chunk()?) as usize;
        bytes.truncate(bytes.len() - COUNT_BYTES);
        (bytes.len() == message_bytes * messages.min(1)).then_some(Self { messages, values: bytes })
    }
}
