//! A whole number in a file that people write.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use serde::de::{self, Deserialize, Deserializer, Unexpected, Visitor};

/// A whole number, which templates often write as `"120"` or `120.0`.
#[derive(Clone, Copy)]
pub(super) struct Integer(i64);

impl Integer {
    /// The number, if it is in a range. A problem completes "the value …".
    pub fn within<T>(self, range: RangeInclusive<T>) -> Result<T, String>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        match T::try_from(self.0) {
            Ok(number) if range.contains(&number) => Ok(number),
            _ => Err(format!("is {}; give {} to {}", self.0, range.start(), range.end())),
        }
    }
}

impl<'de> Deserialize<'de> for Integer {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(IntegerVisitor).map(Self)
    }
}

struct IntegerVisitor;

impl Visitor<'_> for IntegerVisitor {
    type Value = i64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number without a unit")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<i64, E> {
        Ok(number)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<i64, E> {
        number.try_into().map_err(|_| E::custom(format!("{number} is too large")))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<i64, E> {
        // A whole number prints without a point.
        number.to_string().parse().map_err(|_| E::invalid_value(Unexpected::Float(number), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<i64, E> {
        text.trim().parse().map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
    }
}
