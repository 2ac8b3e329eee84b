//! A number with a fraction, such as 0.25 of a GPU or 1.5 cores.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A finite number, such as 0.25 of a GPU or 1.5 cores. In JSON it is a plain number.
#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Decimal(f64);

/// The value is never NaN.
impl Eq for Decimal {}

impl Decimal {
    /// `None` if the value is infinite or NaN, which JSON cannot hold.
    pub fn new(value: f64) -> Option<Self> {
        value.is_finite().then_some(Self(value))
    }

    /// So many thousandths.
    pub fn from_thousandths(thousandths: u64) -> Self {
        Self(thousandths as f64 / 1000.0)
    }

    /// The value.
    pub fn get(self) -> f64 {
        self.0
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Decimal {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().ok().and_then(Self::new).ok_or("give a number such as 2 or 0.25")
    }
}

/// A whole number is written without a point.
impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let whole = self.0 as i64;
        if whole as f64 == self.0 {
            output.serialize_i64(whole)
        } else {
            output.serialize_f64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Decimal {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::new(f64::deserialize(input)?).ok_or_else(|| de::Error::custom("give a finite number"))
    }
}
