//! The indices of an array of jobs, written as for Slurm's `--array`.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

const MAX_JOBS: usize = 250_000;
const MAX_RANGES: usize = 10_000;
const HOW_TO_WRITE: &str = "write an array as in 0-19, 1,3,5 or 0-100:10, and add %4 to run at \
                            most 4 of its jobs at once";

/// Indices such as `0-19`, `1,3,5-7` or `0-100:10`. A final `%4` lets at most four run at once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Array {
    /// In ascending order. Each begins after the one before has ended.
    ranges: Vec<Range>,
    size: usize,
    max_running: Option<usize>,
}

/// `last` is itself one of the indices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Range {
    first: u32,
    last: u32,
    step: u32,
}

impl Array {
    /// How many jobs the array has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// How many of its jobs may hold or wait for GPUs at once.
    pub fn max_running(&self) -> Option<usize> {
        self.max_running
    }

    /// Whether the array has a job with this index.
    pub fn contains(&self, index: u32) -> bool {
        self.first_from(index) == Some(index)
    }

    /// The lowest index that is at least `start`.
    pub fn first_from(&self, start: u32) -> Option<u32> {
        let range = self.ranges.get(self.ranges.partition_point(|range| range.last < start))?;
        let steps = start.saturating_sub(range.first).div_ceil(range.step);
        Some(range.first + steps * range.step)
    }

    /// The indices from `start` on, in ascending order.
    pub fn indices_from(&self, start: u32) -> impl Iterator<Item = u32> {
        let next = |index: &u32| self.first_from(index.checked_add(1)?);
        std::iter::successors(self.first_from(start), next)
    }
}

impl FromStr for Array {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (list, max_running) = match text.split_once('%') {
            Some((list, cap)) => (list, Some(positive(cap)? as usize)),
            None => (text, None),
        };
        if list.split(',').count() > MAX_RANGES {
            return Err(format!("an array may list {MAX_RANGES} ranges; split it"));
        }
        let mut ranges: Vec<Range> = list.split(',').map(Range::parse).try_collect()?;
        ranges.sort_unstable();
        if let Some((a, b)) = ranges.iter().tuple_windows().find(|(a, b)| b.first <= a.last) {
            return Err(format!("the array's ranges {a} and {b} overlap; list each index once"));
        }
        let size = ranges.iter().map(Range::size).sum();
        if size > MAX_JOBS {
            return Err(format!(
                "the array has {size} jobs, and the limit is {MAX_JOBS}; split it"
            ));
        }
        Ok(Self { ranges, size, max_running })
    }
}

impl Range {
    fn parse(text: &str) -> Result<Self, String> {
        let (bounds, step) = match text.split_once(':') {
            Some((bounds, step)) => (bounds, positive(step)?),
            None => (text, 1),
        };
        let (first, last) = bounds.split_once('-').unwrap_or((bounds, bounds));
        let first = number(first)?;
        let last = number(last)?;
        if last < first {
            return Err(format!("the array's range {first}-{last} runs backwards"));
        }
        let last = last - (last - first) % step;
        let step = if first == last { 1 } else { step };
        Ok(Self { first, last, step })
    }

    fn size(&self) -> usize {
        ((self.last - self.first) / self.step) as usize + 1
    }
}

fn number(text: &str) -> Result<u32, String> {
    text.trim().parse().map_err(|_| HOW_TO_WRITE.into())
}

fn positive(text: &str) -> Result<u32, String> {
    match number(text)? {
        0 => Err("an array's step, and its cap after %, must be at least 1".into()),
        number => Ok(number),
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.last != self.first {
            write!(f, "-{}", self.last)?;
        }
        if self.step != 1 {
            write!(f, ":{}", self.step)?;
        }
        Ok(())
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.ranges.iter().format(","))?;
        match self.max_running {
            Some(cap) => write!(f, "%{cap}"),
            None => Ok(()),
        }
    }
}

impl From<Array> for String {
    fn from(array: Array) -> Self {
        array.to_string()
    }
}

impl TryFrom<String> for Array {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn arrays_are_read_as_slurm_reads_them() {
        for (text, indices, cap) in [
            ("0-3", vec![0, 1, 2, 3], None),
            ("7, 1,3-4 %2", vec![1, 3, 4, 7], Some(2)),
            ("0-15:4", vec![0, 4, 8, 12], None),
            ("4294967294-4294967295", vec![u32::MAX - 1, u32::MAX], None),
        ] {
            let array: Array = text.parse().unwrap();
            assert_eq!(Vec::from_iter(array.indices_from(0)), indices);
            assert_eq!(array.max_running(), cap);
        }
    }

    #[test]
    fn a_bad_array_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "write an array as in"),
            ("-1", "write an array as in"),
            ("5-2", "runs backwards"),
            ("0-9%0", "at least 1"),
            ("0-9:0", "at least 1"),
            ("0-9,4", "0-9 and 4 overlap"),
            ("0-250000", "has 250001 jobs"),
        ] {
            let problem = text.parse::<Array>().unwrap_err();
            assert!(problem.contains(cause), "{text}: {problem}");
        }
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(7450),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn an_array_that_is_read_is_consistent_and_reads_back(
            text in "([0-9]{1,3}(-[0-9]{1,3}(:[0-9])?)?,?){1,3}(%[0-9])?|\\PC{0,8}",
        ) {
            let Ok(array) = text.parse::<Array>() else { return Ok(()) };
            let indices = Vec::from_iter(array.indices_from(0));
            prop_assert_eq!(indices.len(), array.size());
            for index in 0..1000 {
                prop_assert_eq!(array.contains(index), indices.binary_search(&index).is_ok());
            }
            prop_assert_eq!(array.to_string().parse::<Array>(), Ok(array));
        }
    }
}
