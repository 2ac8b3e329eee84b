//! What a rank called, in a form that the others can compare with theirs.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Collective, DataType, ReduceOp};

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
        actions_fit && (self.data_type, self.count) == (theirs.data_type, theirs.count)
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
        let [a, b, c, d] = (rank as u32).to_le_bytes();
        let what = [kind, detail, self.data_type as u8, 0, a, b, c, d];
        bytemuck::cast([what, (self.count as u64).to_le_bytes()])
    }

    pub fn from_header(header: [u8; Self::HEADER_BYTES]) -> Option<Self> {
        let [[kind, detail, data_type, _, rank @ ..], count] =
            bytemuck::cast::<_, [[u8; 8]; 2]>(header);
        let rank = u32::from_le_bytes(rank) as usize;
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
        Some(Self { action, data_type, count: u64::from_le_bytes(count) as usize })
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
        let in_blocks =
            matches!(action, Action::Collective(collective) if collective.blocks_in_place(2) == 2);
        write!(f, " of {count} {data_type} values{}", if in_blocks { " a rank" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_header_that_reads_is_written_back_as_the_same_call(kind in 0..12u8, detail in 0..6u8, data_type in 0..11u8, rest: [u8; 12]) {
            let header: Vec<u8> = [kind, detail, data_type, 0].into_iter().chain(rest).collect();
            if let Some(call) = Call::from_header(header.try_into().unwrap()) {
                prop_assert_eq!(Call::from_header(call.to_header()), Some(call));
                prop_assert_eq!(call.to_header()[0], kind);
            }
        }
    }
}
