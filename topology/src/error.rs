//! Why an input was refused.

use std::fmt::{self, Write};

use crate::limits::{MAX_INPUT_BYTES, MAX_NVLINKS};

/// Why a topology or a weight profile could not be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input is over [`MAX_INPUT_BYTES`].
    #[error("the input is over the limit of {} MiB; pass only the topology", MAX_INPUT_BYTES >> 20)]
    TooLarge,
    /// The input is in none of the formats that this crate reads.
    #[error(
        "no GPU matrix found; pass the whole output of `nvidia-smi topo -m`, \
         NCCL's topology XML, or the JSON or YAML that `tightknit topo` prints"
    )]
    UnknownFormat,
    /// The input is for [`Domains::parse`](crate::Domains::parse).
    #[error(
        "this describes the domains above nodes, not one node's GPUs; pass `nvidia-smi topo -m`"
    )]
    NotANode,
    /// A word is not the name of a link type.
    #[error(
        "unknown link label `{0}`; use NV1 to NV{MAX_NVLINKS}, PIX, PXB, PHB, NODE, SYS or SOC"
    )]
    UnknownLabel(String),
    /// Pasted text is damaged.
    #[error("line {line}, column {column}: {problem}")]
    #[non_exhaustive]
    Matrix {
        /// The line, counted from 1.
        line: usize,
        /// The character within the line, counted from 1.
        column: usize,
        /// What is wrong there, and the fix.
        problem: String,
    },
    /// JSON, YAML or XML is malformed, or has an unknown field or a value of the wrong type.
    #[error("bad {format}: {problem}")]
    #[non_exhaustive]
    Syntax {
        /// `JSON`, `YAML` or `XML`.
        format: &'static str,
        /// The parser's account, with the position.
        problem: String,
    },
    /// A field is well formed but holds a value that cannot be right.
    #[error("{field}: {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The path of the field, such as `links[0][3]`.
        field: String,
        /// What is wrong with it, and the fix.
        problem: String,
    },
    /// This machine has no NVIDIA driver, or the driver sees no GPU.
    #[error("this machine shows no NVIDIA GPU ({0})")]
    NoGpus(String),
    /// The driver is there but failed or did not answer.
    #[error("NVML failed: {0}; check that `nvidia-smi` works on this machine")]
    Nvml(String),
    /// The input is from RCCL, `rocm-smi` or `amd-smi`.
    #[error(
        "this describes AMD GPUs, which are not supported; the output of RCCL, rocm-smi and \
         amd-smi is not read"
    )]
    AmdGpus,
    /// The input is an error of `nvidia-smi`, or the output of a tool that shows no GPU links.
    #[error("{0}")]
    OtherOutput(String),
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { field: field.into(), problem: problem.into() }
    }
}

/// Shortens and escapes a piece of input so that a message can quote it safely.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 40;
    let mut shown: String = text.chars().take(MAX_CHARS).flat_map(char::escape_debug).collect();
    if text.chars().nth(MAX_CHARS).is_some() {
        shown.push('…');
    }
    shown
}

/// The first `max_chars` characters of a message. The rest, which may quote megabytes of input, is
/// never copied.
pub fn shortened(message: impl fmt::Display, max_chars: usize) -> String {
    let mut start = MessageStart { text: String::new(), chars_left: max_chars };
    // The writer fails on purpose once it is full.
    let _ = write!(start, "{message}");
    start.text
}

struct MessageStart {
    text: String,
    chars_left: usize,
}

impl Write for MessageStart {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        for c in piece.chars() {
            self.chars_left = self.chars_left.checked_sub(1).ok_or(fmt::Error)?;
            self.text.push(c);
        }
        Ok(())
    }
}
