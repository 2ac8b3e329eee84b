//! Reads JSON that may have fields which this version does not know.
//!
//! A type that people write, such as a topology, denies unknown fields so that a misspelling is
//! caught. The same type also passes between our own programs and lies in the store, where a
//! newer version may have added a field. These functions drop such fields, at every level, before
//! the type sees them. They do not reach into the data of an enum's variant, and an unknown
//! variant is still an error.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error, IntoDeserializer, Visitor};
use serde_json::Value;

/// Reads a value from JSON, ignoring unknown fields.
pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, serde_json::Error> {
    // Most documents have no unknown field, and reading them directly is several times faster.
    if let Ok(value) = serde_json::from_slice(json) {
        return Ok(value);
    }
    let tree: Value = serde_json::from_slice(json)?;
    T::deserialize(KnownFields(tree))
}

/// Reads a value, ignoring unknown fields. Name it in `#[serde(deserialize_with = "…")]`.
pub fn deserialize<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    let tree = Value::deserialize(input)?;
    T::deserialize(KnownFields(tree)).map_err(D::Error::custom)
}

/// A JSON tree that shows each struct only the fields that the struct names.
struct KnownFields(Value);

impl<'de> Deserializer<'de> for KnownFields {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        if let Value::Object(entries) = &mut self.0 {
            entries.retain(|key, _| fields.contains(&key.as_str()));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        match self.0 {
            Value::Array(items) => {
                let items = items.into_iter().map(KnownFields);
                SeqDeserializer::new(items).deserialize_any(visitor)
            }
            Value::Object(entries) => {
                let entries = entries.into_iter().map(|(key, value)| (key, KnownFields(value)));
                MapDeserializer::new(entries).deserialize_any(visitor)
            }
            scalar => scalar.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map identifier ignored_any
    }
}

impl IntoDeserializer<'_, serde_json::Error> for KnownFields {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
