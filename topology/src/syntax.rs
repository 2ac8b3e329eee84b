//! JSON and YAML parsing, within budgets and with errors that give the place.

use std::fmt;

use serde::de::{self, Deserialize, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};

use crate::error::{Error, shortened};
use crate::size_limits::{Counter, SizeLimits};
use crate::text::Text;

const MAX_MESSAGE_CHARS: usize = 400;

/// Reads JSON or YAML, also from inside a Markdown code fence.
pub(crate) fn from_document<T: DeserializeOwned>(
    text: &Text,
    limits: &SizeLimits,
) -> Result<T, Error> {
    text.check_outside_comments()?;
    let text = without_code_fence(text.as_str());
    if !looks_like_json(text) {
        return from_yaml(text, limits);
    }
    let json_error = match from_json(text, limits) {
        Err(error @ Error::Syntax { .. }) => error,
        read_or_past_limit => return read_or_past_limit,
    };
    // YAML also takes the trailing commas and single quotes of hand-written JSON.
    match from_yaml(text, limits) {
        Err(Error::Syntax { .. }) => Err(json_error),
        read_or_past_limit => read_or_past_limit,
    }
}

/// The text inside a code fence, if there is one. The fence's own line stays, empty, so that lines
/// keep their numbers.
fn without_code_fence(text: &str) -> &str {
    if let Some(opened) = text.trim().strip_prefix("```")
        && let Some(inside) = opened.strip_suffix("```")
        && let Some(end_of_fence_line) = inside.find('\n')
    {
        return &inside[end_of_fence_line..];
    }
    text
}

/// Whether the text starts with a brace that no bare key follows, as one would in YAML.
fn looks_like_json(text: &str) -> bool {
    match text.trim_start().strip_prefix('{') {
        Some(rest) => !rest.trim_start().starts_with(char::is_alphabetic),
        None => false,
    }
}

/// Whether one of these fields starts a line, or follows a brace or a comma.
pub(crate) fn has_field(text: &str, names: &[&str]) -> bool {
    let mut entries = text.split(['\n', '{', ',']).filter_map(|piece| piece.split_once(':'));
    entries.any(|(key, _value)| names.contains(&key.trim().trim_matches(['"', '\''])))
}

fn from_yaml<T: DeserializeOwned>(text: &str, limits: &SizeLimits) -> Result<T, Error> {
    check_yaml(text, limits)?;
    serde_saphyr::from_str_with_options(text, yaml_options())
        .map_err(|error| syntax_error("YAML", error))
}

/// Refuses YAML that is past a limit. Other faults are left to the typed read, which words them
/// better and is held to the same budgets.
fn check_yaml(text: &str, limits: &SizeLimits) -> Result<(), Error> {
    let mut options = yaml_options();
    // A name such as `.inf` or `1e999` looks like a float here, and must not end the count.
    options.non_finite_float_policy = serde_saphyr::NonFiniteFloatPolicy::PassThrough;
    let mut counter = Counter::new(limits);
    let counted = serde_saphyr::with_deserializer_from_str_with_options(text, options, |parser| {
        counter.deserialize(parser)
    });
    counter.finish()?;
    match counted {
        Err(error @ serde_saphyr::Error::Budget { .. }) => Err(syntax_error("YAML", error)),
        _ => Ok(()),
    }
}

/// The budgets of `serde-saphyr` stop alias and nesting bombs at once.
fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: 16,
            max_nodes: 600_000,
            max_total_scalar_bytes: 8 << 20,
        },
    }
}

fn from_json<T: DeserializeOwned>(text: &str, limits: &SizeLimits) -> Result<T, Error> {
    limits.check_json(text.as_bytes())?;
    let mut parser = serde_json::Deserializer::from_str(text);
    serde_path_to_error::deserialize(&mut parser).map_err(|error| syntax_error("JSON", error))
}

/// A parser's error, shortened and without control characters. Parsers quote the input, which can
/// be long and can hold terminal escapes.
pub(crate) fn syntax_error(format: &'static str, error: impl fmt::Display) -> Error {
    let message = shortened(error, MAX_MESSAGE_CHARS).replace(
        "budget breached",
        "over the limit of 600,000 values, 8 MiB of text or 16 levels, aliases included",
    );
    // The YAML parser goes on to give advice that is meant for programmers.
    let message = message.split("; use from_str").next().unwrap_or_default();
    let problem = message.chars().filter(|c| !c.is_control()).take(MAX_MESSAGE_CHARS).collect();
    Error::Syntax { format, problem }
}

/// A value as written, so that the name `no` is no boolean, with its line if the parser knows it.
#[derive(Debug, serde::Deserialize)]
#[serde(transparent)]
pub struct Located(serde_saphyr::Spanned<String>);

impl Located {
    /// The value, as text.
    pub fn text(&self) -> &str {
        &self.0.value
    }

    /// `line 3`, or `otherwise` in JSON, whose parser keeps no lines.
    pub fn place(&self, otherwise: impl FnOnce() -> String) -> String {
        match self.0.referenced.line() {
            0 => otherwise(),
            line => format!("line {line}"),
        }
    }
}

/// A number or a string, kept as text: people write `numa: 0` as well as `numa: "0"`.
#[derive(Debug)]
pub(crate) struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor).map(Scalar)
    }
}

struct ScalarVisitor;

impl Visitor<'_> for ScalarVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a string")
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<String, E> {
        Ok(value.to_owned())
    }
}
