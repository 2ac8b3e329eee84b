//! Refuses a JSON or YAML document at the entry that passes a limit, before anything is built.
//!
//! The three bytes `{},` can become a struct of hundreds, so a limit on a document's bytes does not
//! bound its memory. A first pass therefore counts the document's values and keeps none of them.
//! It needs no help from the type that is read afterwards, so it also guards other crates' types.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::error::{Error, excerpt};
use crate::syntax::syntax_error;

/// The limits on one kind of document.
#[derive(Debug, Clone, Copy)]
pub struct SizeLimits {
    /// The most values in all. Each scalar, list and map is one; keys do not count.
    pub values: usize,
    /// The fields that have a limit of their own.
    pub fields: &'static [FieldLimit],
}

/// The most entries of a list or map. If its path occurs several times, their entries add up.
#[derive(Debug, Clone, Copy)]
pub struct FieldLimit {
    /// Keys joined by dots, with `[]` for any entry of a list: `domains[].nodes`. A leading `*`
    /// stands for any start.
    pub path: &'static str,
    /// The limit.
    pub max: usize,
    /// What the entries are, in the plural.
    pub entries: &'static str,
    /// What to do about too many.
    pub fix: &'static str,
}

impl FieldLimit {
    fn applies_to(&self, path: &str) -> bool {
        match self.path.strip_prefix('*') {
            Some(ending) => path.ends_with(ending),
            None => path == self.path,
        }
    }

    /// The refusal of one entry too many. Readers of other formats give it too.
    pub(crate) fn problem(&self) -> String {
        let Self { max, entries, fix, .. } = self;
        format!("there are over {max} {entries}, which is the limit; {fix}")
    }
}

impl SizeLimits {
    /// Limits for a document in which no field has a limit of its own.
    pub const fn values(values: usize) -> Self {
        Self { values, fields: &[] }
    }

    /// Gives [`Error::Invalid`] for JSON that is past a limit, and [`Error::Syntax`] for text that
    /// cannot be counted.
    pub fn check_json(&self, json: &[u8]) -> Result<(), Error> {
        let mut counter = Counter::new(self);
        let mut parser = serde_json::Deserializer::from_slice(json);
        let outcome = counter.deserialize(&mut parser).and_then(|()| parser.end());
        counter.finish()?;
        outcome.map_err(|error| syntax_error("JSON", error))
    }
}

/// Counts the values that a parser shows it, and stops the parser at the first one too many.
pub(crate) struct Counter<'a> {
    limits: &'a SizeLimits,
    values: usize,
    /// The entries so far, for each of [`SizeLimits::fields`].
    entries: Vec<usize>,
    /// The path of the value that is being counted.
    path: String,
    /// Kept here, because a parser's error can carry only text.
    refusal: Option<Error>,
}

impl<'a> Counter<'a> {
    pub fn new(limits: &'a SizeLimits) -> Self {
        let entries = vec![0; limits.fields.len()];
        Self { limits, values: 0, entries, path: String::new(), refusal: None }
    }

    /// The refusal, if a limit was passed.
    pub fn finish(self) -> Result<(), Error> {
        self.refusal.map_or(Ok(()), Err)
    }

    /// The position in [`SizeLimits::fields`] of the current path's limit.
    fn current_limit(&self) -> Option<usize> {
        self.limits.fields.iter().position(|limit| limit.applies_to(&self.path))
    }

    fn count_value<E: de::Error>(&mut self) -> Result<(), E> {
        self.values += 1;
        let max = self.limits.values;
        if self.values <= max {
            return Ok(());
        }
        Err(self.refuse(format!(
            "here the document passes {max} values, which is the limit; shorten its lists"
        )))
    }

    fn count_entry<E: de::Error>(&mut self, limit: Option<usize>) -> Result<(), E> {
        let Some(position) = limit else { return Ok(()) };
        let limit = &self.limits.fields[position];
        self.entries[position] += 1;
        if self.entries[position] <= limit.max {
            return Ok(());
        }
        Err(self.refuse(limit.problem()))
    }

    fn refuse<E: de::Error>(&mut self, problem: String) -> E {
        self.refusal = Some(Error::invalid(excerpt(&self.path), problem));
        E::custom("past a limit")
    }
}

impl<'de> DeserializeSeed<'de> for &mut Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        self.count_value()?;
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a scalar, a list or a map")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let limit = self.current_limit();
        let own_path_len = self.path.len();
        loop {
            self.path.push_str("[]");
            let entry = list.next_element_seed(&mut *self)?;
            self.path.truncate(own_path_len);
            if entry.is_none() {
                return Ok(());
            }
            self.count_entry(limit)?;
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let limit = self.current_limit();
        let own_path_len = self.path.len();
        while let Some(key) = map.next_key::<String>()? {
            self.count_entry(limit)?;
            if own_path_len > 0 {
                self.path.push('.');
            }
            self.path.push_str(&key);
            map.next_value_seed(&mut *self)?;
            self.path.truncate(own_path_len);
        }
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}
