//! A queue's `capacity` or `maximum-capacity`, in each of YARN's modes.

use crate::cluster::model::queues::{Amount, WHOLE};

const GPU_RESOURCE: &str = "yarn.io/gpu";
/// YARN lets the percentages of siblings add up to this, since they are rounded.
const MAX_ROUNDED_PERCENT: f64 = 100.05;
const MAX_NUMBER: f64 = 1e8;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Capacity {
    Percent(f64),
    /// A part of what the siblings with percentages leave, as in `3w`.
    Weight(f64),
    Gpus(usize),
    /// Amounts of other resources only, as in `[memory=10240,vcores=12]`.
    WithoutGpus,
}

impl Capacity {
    pub const EXPECTED: &str =
        "a percentage, a weight such as `3w`, or resources such as `[yarn.io/gpu=8]`";

    pub fn parse(text: &str) -> Option<Self> {
        let Some(resources) = text.strip_prefix('[') else {
            return Self::parse_relative(text).or_else(|| Self::parse_percent(text));
        };
        for resource in resources.strip_suffix(']')?.split(',') {
            let (name, amount) = resource.split_once('=')?;
            if name.trim() == GPU_RESOURCE {
                let amount = amount.trim();
                return Self::parse_relative(amount).or_else(|| Self::parse_gpus(amount));
            }
        }
        Some(Self::WithoutGpus)
    }

    /// Reads `3w` or `25%`.
    fn parse_relative(text: &str) -> Option<Self> {
        match text.strip_suffix('w') {
            Some(weight) => number(weight).map(Self::Weight),
            None => Self::parse_percent(text.strip_suffix('%')?),
        }
    }

    fn parse_percent(text: &str) -> Option<Self> {
        number(text).filter(|&percent| percent <= 100.0).map(Self::Percent)
    }

    fn parse_gpus(text: &str) -> Option<Self> {
        number(text).map(|gpus| Self::Gpus(gpus as usize))
    }

    /// The amount, if it does not depend on the queue's siblings.
    pub fn amount(self) -> Option<Amount> {
        match self {
            Self::Percent(percent) => Some(share(percent)),
            Self::Gpus(gpus) => Some(Amount::Gpus(gpus)),
            Self::Weight(_) | Self::WithoutGpus => None,
        }
    }
}

pub(super) fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..=MAX_NUMBER).contains(number))
}

/// A percentage as an amount, rounded down.
pub(super) fn share(percent: f64) -> Amount {
    // The small term keeps a product such as 28.999… from being rounded down.
    Amount::BasisPoints(((percent * 100.0 + 1e-6) as usize).min(WHOLE))
}

/// The guarantee of each of some siblings; `None` for one that has none.
pub(super) fn guarantees(siblings: &[Option<Capacity>]) -> Vec<Option<Amount>> {
    let mut total_percent = 0.0;
    let mut total_weight = 0.0;
    for capacity in siblings.iter().flatten() {
        match capacity {
            Capacity::Percent(percent) => total_percent += percent,
            Capacity::Weight(weight) => total_weight += weight,
            Capacity::Gpus(_) | Capacity::WithoutGpus => {}
        }
    }
    let is_rounded_up = total_percent > 100.0 && total_percent <= MAX_ROUNDED_PERCENT;
    let scale = if is_rounded_up { 100.0 / total_percent } else { 1.0 };
    let percent_left = f64::max(100.0 - total_percent, 0.0);

    let guarantee = |capacity: &Option<Capacity>| {
        let amount = match (*capacity)? {
            Capacity::Percent(percent) => share(percent * scale),
            Capacity::Weight(weight) if weight > 0.0 => share(percent_left * weight / total_weight),
            other => other.amount()?,
        };
        (amount.of(1.0) > 0.0).then_some(amount)
    };
    siblings.iter().map(guarantee).collect()
}
