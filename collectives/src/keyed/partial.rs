//! Some of a batch's messages, combined.

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};

use crate::reduce::{Reducer, Shares};
use crate::{DataType, ReduceOp};

const COUNT_BYTES: usize = size_of::<u64>();

/// 16-bit floats are combined as `f32`: a sum of `bf16` ones would stop at 256.
pub(super) fn reducer(data_type: DataType, op: ReduceOp) -> Reducer {
    Reducer { data_type: if data_type.bytes() == 2 { DataType::F32 } else { data_type }, op }
}

pub(super) fn widened(data_type: DataType, values: Vec<u8>) -> Vec<u8> {
    let widen = match data_type {
        DataType::F16 => |bytes: &[u8]| pod_read_unaligned::<f16>(bytes).to_f32(),
        DataType::Bf16 => |bytes: &[u8]| pod_read_unaligned::<bf16>(bytes).to_f32(),
        _ => return values,
    };
    values.chunks_exact(2).flat_map(|bytes| widen(bytes).to_ne_bytes()).collect()
}

pub(super) fn narrowed(data_type: DataType, values: Vec<u8>) -> Vec<u8> {
    let narrow = match data_type {
        DataType::F16 => |value| f16::from_f32(value).to_ne_bytes(),
        DataType::Bf16 => |value| bf16::from_f32(value).to_ne_bytes(),
        _ => return values,
    };
    values.chunks_exact(4).flat_map(|bytes| narrow(pod_read_unaligned(bytes))).collect()
}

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
