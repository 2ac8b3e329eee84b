//! What travels on a control link.
//!
//! Ranks of different releases can meet in one clique. The serde names of the variants and fields
//! here, and of the types that they contain, are therefore fixed.

use serde::{Deserialize, Serialize};

use super::failure::Failure;
use crate::tensor::Call;

/// The most bytes of a keyed message that one frame carries.
pub(crate) const PIECE_BYTES: usize = 64 << 10;
pub(super) const MAX_FRAME_BYTES: usize = 4 * PIECE_BYTES;
/// Keeps a report within a frame, however many threads wait.
const MAX_REPORTED_WAITS: usize = 64;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    /// A part of a keyed message.
    Piece(Key, Piece),
    /// This many bytes of the recipient's budget for sending are free again.
    Credit(usize),
    /// The recipient may send the next piece under this key even if its budget is spent.
    Want(Key),
    /// Withdraws a `Want`.
    Unwant(Key),
    /// What the sender has called on its GPU since the last such frame. Empty as a heartbeat.
    Calls(Vec<Call>),
    /// The sender is leaving, and makes no more calls on its GPU.
    NoMoreCalls,
    /// The sender still makes progress in this call, so waits in it must not time out.
    #[serde(rename = "AtWork")]
    KeepAlive(String),
    /// Asks for a `Report`.
    Probe,
    Report(WaitReport),
    #[serde(rename = "Verdict")]
    Failure(Failure),
    /// The sender leaves. The recipient answers by closing the link.
    Goodbye,
    /// To a rank that is leaving: the sender's GPU has done all of its calls, this many
    /// collectives among them.
    GpuIdle(u64),
}

/// What matches the ranks' parts of a keyed operation.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Key {
    pub context: String,
    pub name: String,
}

/// Up to `PIECE_BYTES` of a keyed message.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Piece {
    /// What the sender called, which the receiver must have called too.
    pub call: String,
    pub is_last: bool,
    /// Whether the message's first sender waits to hear that all ranks have the message.
    pub confirm: bool,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

/// How far a rank has come on its GPU. A lesser value is further behind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub collectives: u64,
    /// Whether NCCL has returned from the last call.
    pub is_queued: bool,
}

impl Progress {
    /// Whether the rank is in a call of NCCL. A rank on a host transport has no collectives here.
    pub fn is_inside_nccl(self) -> bool {
        self.collectives > 0 && !self.is_queued
    }
}

/// One long wait of a rank.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Wait {
    /// The ranks that are waited for. Empty in a wait for the GPU.
    pub peers: Vec<usize>,
    pub call: String,
}

/// A rank's answer to a probe.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct WaitReport {
    pub waits: Vec<Wait>,
    pub progress: Progress,
}

impl WaitReport {
    pub fn new<'a>(waits: impl IntoIterator<Item = &'a Wait>, progress: Progress) -> Self {
        let waits = waits.into_iter().take(MAX_REPORTED_WAITS).cloned().collect();
        Self { waits, progress }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renamed_frames_keep_their_released_names() {
        let cases: [(Frame, &[u8]); 2] = [
            (Frame::KeepAlive("a".into()), b"\x81\xA6AtWork\xA1a"),
            (Frame::Failure(Failure::Gone(3)), b"\x81\xA7Verdict\x81\xA4Gone\x03"),
        ];
        for (frame, bytes) in cases {
            assert_eq!(rmp_serde::to_vec_named(&frame).unwrap(), bytes);
        }
    }
}
