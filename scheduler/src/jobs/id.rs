//! The id of a job.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// As in Slurm, `17` is a job or a whole array, and `17_3` is the job with index 3 of array 17.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct JobId {
    /// The number of the submission. The first has number 1.
    pub number: u64,
    /// The index within an array.
    pub index: Option<u32>,
}

impl JobId {
    /// The id of a whole submission.
    pub fn whole(number: u64) -> Self {
        Self { number, index: None }
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => write!(f, "{}_{index}", self.number),
            None => write!(f, "{}", self.number),
        }
    }
}

impl FromStr for JobId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const PROBLEM: &str = "a job is named by its id, such as 17, or 17_3 for a job of an \
                               array; `tightknit jobs --name TEXT` finds the id";
        let Some((number, index)) = text.split_once('_') else {
            return text.parse().map(Self::whole).map_err(|_| PROBLEM);
        };
        let number = number.parse().map_err(|_| PROBLEM)?;
        let index = index.parse().map_err(|_| PROBLEM)?;
        Ok(Self { number, index: Some(index) })
    }
}

impl From<JobId> for String {
    fn from(id: JobId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for JobId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
