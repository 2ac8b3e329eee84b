//! Some of a batch's messages, combined.

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};

use crate::reduce::{Counts, Reducer};
use crate::{DataType, ReduceOp};

const COUNT_BYTES: usize = size_of::<u64>();

/// The reducer of a batch. It combines 16-bit floats as `f32`, since a sum of `bf16` ones would
/// stop at 256.
pub(super) fn reducer(data_type: DataType, op: ReduceOp) -> Reducer {
    match data_type {
        DataType::F16 | DataType::Bf16 => Reducer { data_type: DataType::F32, op },
        _ => Reducer { data_type, op },
    }
}

/// Converts `values` from `data_type` to the type that `reducer` works in.
pub(super) fn widened(data_type: DataType, values: Vec<u8>) -> Vec<u8> {
    let widen = match data_type {
        DataType::F16 => |bytes: &[u8]| pod_read_unaligned::<f16>(bytes).to_f32(),
        DataType::Bf16 => |bytes: &[u8]| pod_read_unaligned::<bf16>(bytes).to_f32(),
        _ => return values,
    };
    values.chunks_exact(size_of::<f16>()).flat_map(|bytes| widen(bytes).to_ne_bytes()).collect()
}

/// Undoes `widened`.
pub(super) fn narrowed(data_type: DataType, values: Vec<u8>) -> Vec<u8> {
    let narrow = match data_type {
        DataType::F16 => |value| f16::from_f32(value).to_ne_bytes(),
        DataType::Bf16 => |value| bf16::from_f32(value).to_ne_bytes(),
        _ => return values,
    };
    values
        .chunks_exact(size_of::<f32>())
        .flat_map(|bytes| narrow(pod_read_unaligned(bytes)))
        .collect()
}

#[derive(Default)]
pub(super) struct Partial {
    /// How many messages are combined in `values`.
    pub messages: usize,
    /// Empty while there are no messages.
    pub values: Vec<u8>,
}

impl Partial {
    /// Takes in `values`, which combine `messages` messages.
    pub fn absorb(&mut self, reducer: Reducer, values: &[u8], messages: usize) {
        if messages == 0 {
            return;
        }
        if self.messages == 0 {
            self.values = values.to_vec();
        } else {
            let counts = Counts { own: self.messages, theirs: messages };
            reducer.combine(&mut self.values, None, values, counts);
        }
        self.messages += messages;
    }

    /// The values, followed by the number of messages as a little-endian `u64`.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.values.extend((self.messages as u64).to_le_bytes());
        self.values
    }

    /// `None` unless `bytes` came from a batch whose messages have `message_bytes`.
    pub fn from_bytes(mut bytes: Vec<u8>, message_bytes: usize) -> Option<Self> {
        let messages = u64::from_le_bytes(*bytes.last_chunk()?) as usize;
        bytes.truncate(bytes.len() - COUNT_BYTES);
        let expected_bytes = if messages == 0 { 0 } else { message_bytes };
        if bytes.len() != expected_bytes {
            return None;
        }
        Some(Self { messages, values: bytes })
    }
}
