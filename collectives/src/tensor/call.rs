//! What a rank called, in a form that the others can compare with theirs.
//!
//! Ranks of different releases can meet in one clique, so the serde names and the header are fixed.
//! So is the wording of a call, which ranks compare too.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::collective::Collective;
use crate::{DataType, ReduceOp};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Action {
    Join,
    Collective(Collective),
    /// `both_ways` means that the rank exchanges data with its partner in one call.
    Send {
        to: usize,
        both_ways: bool,
    },
    Receive {
        from: usize,
        both_ways: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Call {
    pub action: Action,
    pub data_type: DataType,
    /// The elements in one block.
    pub count: usize,
}

/// A call as it travels ahead of its data. The numbers are little-endian.
struct Header {
    /// Byte 0: the action, as numbered in `Call::to_header`.
    kind: u8,
    /// Byte 1: the operator of a reduction, or 1 for half of a send-receive with one rank, else 0.
    detail: u8,
    /// Byte 2. Byte 3 is unused.
    data_type: u8,
    /// Bytes 4 to 7: the root or the partner, else 0.
    rank: u32,
    /// Bytes 8 to 15.
    count: u64,
}

impl Header {
    #[inline]
    fn to_bytes(&self) -> [u8; Call::HEADER_BYTES] {
        let mut bytes = [0; Call::HEADER_BYTES];
        bytes[0] = self.kind;
        bytes[1] = self.detail;
        bytes[2] = self.data_type;
        bytes[4..8].copy_from_slice(&self.rank.to_le_bytes());
        bytes[8..].copy_from_slice(&self.count.to_le_bytes());
        bytes
    }

    fn from_bytes(bytes: [u8; Call::HEADER_BYTES]) -> Self {
        Self {
            kind: bytes[0],
            detail: bytes[1],
            data_type: bytes[2],
            rank: u32::from_le(bytemuck::pod_read_unaligned(&bytes[4..8])),
            count: u64::from_le(bytemuck::pod_read_unaligned(&bytes[8..])),
        }
    }
}

impl Call {
    pub const JOIN: Self = Self { action: Action::Join, data_type: DataType::U8, count: 0 };
    pub const HEADER_BYTES: usize = 16;

    pub fn block_bytes(&self) -> usize {
        self.count * self.data_type.bytes()
    }

    /// The other rank of a send or a receive.
    pub fn partner(&self) -> Option<usize> {
        match self.action {
            Action::Send { to: partner, .. } | Action::Receive { from: partner, .. } => {
                Some(partner)
            }
            _ => None,
        }
    }

    /// Whether `theirs` is what the rank at the other end must have called.
    pub fn fits(&self, theirs: &Self) -> bool {
        let actions_fit = match (self.action, theirs.action) {
            (Action::Send { both_ways: a, .. }, Action::Receive { both_ways: b, .. })
            | (Action::Receive { both_ways: a, .. }, Action::Send { both_ways: b, .. }) => a == b,
            (own, theirs) => own == theirs && self.partner().is_none(),
        };
        actions_fit && self.data_type == theirs.data_type && self.count == theirs.count
    }

    #[inline]
    pub fn to_header(self) -> [u8; Self::HEADER_BYTES] {
        let (kind, detail, rank) = match self.action {
            Action::Collective(collective) => match collective {
                Collective::Allreduce(op) => (0, op as u8, 0),
                Collective::Reduce(op, root) => (1, op as u8, root),
                Collective::Broadcast(root) => (2, 0, root),
                Collective::Allgather => (3, 0, 0),
                Collective::Gather(root) => (4, 0, root),
                Collective::Scatter(root) => (5, 0, root),
                Collective::ReduceScatter(op) => (6, op as u8, 0),
                Collective::AllToAll => (7, 0, 0),
            },
            Action::Send { to, both_ways } => (8, both_ways.into(), to),
            Action::Receive { from, both_ways } => (9, both_ways.into(), from),
            Action::Join => (10, 0, 0),
        };
        let data_type = self.data_type as u8;
        Header { kind, detail, data_type, rank: rank as u32, count: self.count as u64 }.to_bytes()
    }

    pub fn from_header(header: [u8; Self::HEADER_BYTES]) -> Option<Self> {
        let Header { kind, detail, data_type, rank, count } = Header::from_bytes(header);
        let rank = rank as usize;
        let op = *ReduceOp::ALL.iter().find(|&&op| op as u8 == detail)?;
        let action = match kind {
            0 => Action::Collective(Collective::Allreduce(op)),
            1 => Action::Collective(Collective::Reduce(op, rank)),
            2 => Action::Collective(Collective::Broadcast(rank)),
            3 => Action::Collective(Collective::Allgather),
            4 => Action::Collective(Collective::Gather(rank)),
            5 => Action::Collective(Collective::Scatter(rank)),
            6 => Action::Collective(Collective::ReduceScatter(op)),
            7 => Action::Collective(Collective::AllToAll),
            8 => Action::Send { to: rank, both_ways: detail == 1 },
            9 => Action::Receive { from: rank, both_ways: detail == 1 },
            10 => Action::Join,
            _ => return None,
        };
        let data_type = *DataType::ALL.iter().find(|&&known| known as u8 == data_type)?;
        Some(Self { action, data_type, count: count as usize })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { action, data_type, count } = *self;
        match action {
            Action::Join => return f.write_str("join"),
            Action::Collective(collective) => write!(f, "{collective}"),
            Action::Send { to, both_ways: false } => write!(f, "send to rank {to}"),
            Action::Receive { from, both_ways: false } => write!(f, "receive from rank {from}"),
            Action::Send { to, .. } => write!(f, "send-receive with rank {to}, sending"),
            Action::Receive { from, .. } => write!(f, "send-receive with rank {from}, receiving"),
        }?;
        write!(f, " of {count} {data_type} values")?;
        if let Action::Collective(collective) = action
            && collective.has_block_for_each_rank()
        {
            f.write_str(" a rank")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_header_keeps_its_released_layout() {
        let action = Action::Collective(Collective::Reduce(ReduceOp::Max, 0x0304));
        let call = Call { action, data_type: DataType::F32, count: 0x0506 };
        assert_eq!(call.to_header(), [1, 2, 7, 0, 4, 3, 0, 0, 6, 5, 0, 0, 0, 0, 0, 0]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_header_that_reads_is_written_back_as_the_same_call(
            kind in 0..12u8,
            detail in 0..6u8,
            data_type in 0..11u8,
            rest: [u8; 12],
        ) {
            let header: Vec<u8> = [kind, detail, data_type, 0].into_iter().chain(rest).collect();
            if let Some(call) = Call::from_header(header.try_into().unwrap()) {
                prop_assert_eq!(Call::from_header(call.to_header()), Some(call));
                prop_assert_eq!(call.to_header()[0], kind);
            }
        }
    }
}
