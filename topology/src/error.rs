//! Why an input was refused, and what was doubtful in one that was read.

use std::fmt;

use crate::link::{LinkType, MAX_NVLINKS};
use crate::text::MAX_INPUT_BYTES;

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
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { field: field.into(), problem: problem.into() }
    }
}

/// Something doubtful in an input that was read all the same. Show it to the user.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Warning {
    text: String,
    pub(crate) asymmetry: Option<Asymmetry>,
}

/// Two GPUs, and what each one's row says of their link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Asymmetry {
    pub gpus: [usize; 2],
    pub cells: [LinkType; 2],
}

impl Warning {
    pub(crate) fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), asymmetry: None }
    }

    pub(crate) fn asymmetry(asymmetry: Asymmetry) -> Self {
        let Asymmetry { gpus: [a, b], cells: [there, back] } = asymmetry;
        let worse = there.max(back);
        let text = format!(
            "GPU{a} and GPU{b} disagree on their link ({there} and {back}); the worse one, {worse}, stands"
        );
        Self { text, asymmetry: Some(asymmetry) }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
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
