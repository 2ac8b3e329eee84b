//! How a placement compares with the ideal one, in the few words that people are shown.

use std::cmp::Ordering;
use std::fmt;

use serde::{Serialize, Serializer};

use crate::Policy;

/// A placement beside the one that an empty node or cluster would give the same request.
///
/// No variant says "better than ideal". Cost is only the last thing that a gang is chosen by, so a
/// worse placement can cost less: eight GPUs and two have more NVLink pairs than five and five.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VersusIdeal {
    /// The placement is no worse in any way.
    AsGood,
    /// The placement costs more.
    Costlier {
        /// The placement's cost.
        cost: u64,
        /// The ideal's cost, which is lower.
        ideal_cost: u64,
    },
    /// The placement costs no more, but its worst node reaches fewer NICs.
    Narrower,
    /// The placement costs no more, but spans a wider level or more nodes.
    Wider,
    /// The placement costs less, and the policy asks for the costliest set.
    LessSpread,
}

impl VersusIdeal {
    /// Compares by cost alone, which is all there is to compare within a node.
    pub fn by_cost(cost: u64, ideal_cost: u64, policy: Policy) -> Self {
        match cost.cmp(&ideal_cost) {
            Ordering::Greater => Self::Costlier { cost, ideal_cost },
            Ordering::Less if policy == Policy::Spread => Self::LessSpread,
            Ordering::Less | Ordering::Equal => Self::AsGood,
        }
    }
}

impl fmt::Display for VersusIdeal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::AsGood => f.write_str("1.0 × ideal"),
            Self::Costlier { ideal_cost: 0, .. } => f.write_str("costlier than ideal"),
            Self::Costlier { cost, ideal_cost } => {
                write!(f, "{} × ideal", multiple(cost.into(), ideal_cost.into()))
            }
            Self::Narrower => f.write_str("narrower bottleneck than ideal"),
            Self::Wider => f.write_str("wider span than ideal"),
            Self::LessSpread => f.write_str("less spread than ideal"),
        }
    }
}

impl Serialize for VersusIdeal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A ratio over 1, to the nearest tenth. Under 1.1 it is rounded up to a hundredth instead, so
/// that only an ideal placement reads as 1.0.
fn multiple(cost: u128, ideal_cost: u128) -> String {
    let hundredths = (100 * cost).div_ceil(ideal_cost);
    if hundredths < 110 {
        return format!("1.{:02}", hundredths - 100);
    }
    let tenths = (10 * cost + ideal_cost / 2) / ideal_cost;
    format!("{}.{}", tenths / 10, tenths % 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_reads_as_a_multiple_of_the_ideal() {
        for (cost, ideal_cost, policy, words) in [
            (12_500, 12_500, Policy::Pack, "1.0 × ideal"),
            (0, 0, Policy::Pack, "1.0 × ideal"),
            (60, 0, Policy::Pack, "costlier than ideal"),
            (4_166_673, 4_166_672, Policy::Pack, "1.01 × ideal"),
            (109, 100, Policy::Pack, "1.09 × ideal"),
            (1091, 1000, Policy::Pack, "1.1 × ideal"),
            (244, 100, Policy::Pack, "2.4 × ideal"),
            (296, 100, Policy::Pack, "3.0 × ideal"),
            (u64::MAX, u64::MAX / 2, Policy::Pack, "2.0 × ideal"),
            (60, 200, Policy::Pack, "1.0 × ideal"),
            (300, 300, Policy::Spread, "1.0 × ideal"),
            (200, 300, Policy::Spread, "less spread than ideal"),
            (600, 300, Policy::Spread, "2.0 × ideal"),
        ] {
            let found = VersusIdeal::by_cost(cost, ideal_cost, policy);
            assert_eq!(found.to_string(), words, "{cost} against {ideal_cost}");
        }
    }
}
