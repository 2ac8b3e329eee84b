//! What was doubtful in an input that was read all the same.

use std::fmt;

use crate::link::LinkType;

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
            "GPU{a} and GPU{b} disagree on their link ({there} and {back}); the worse one, \
             {worse}, stands"
        );
        Self { text, asymmetry: Some(asymmetry) }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
