//! Parses request bodies. The content type is ignored, so that a plain `curl -d` works.

use axum::body::Body;
use serde::de::DeserializeOwned;
use tightknit_scheduler::cluster::{MAX_CONTAINERS, MAX_LABELS};
use tightknit_topology::shared::{FieldLimit, SizeLimits, shortened};
use tightknit_topology::{Error, MAX_GPUS, MAX_INPUT_BYTES};
use tokio::sync::Semaphore;

use super::throttle::{self, run_blocking};
use crate::http::{BufferedBody, SMALL_BODY_BYTES};
use crate::problem::{MAX_DETAIL_CHARS, Problem};

/// The lists that have a limit, in the JSON of any route.
const JSON_LIMITS: SizeLimits = SizeLimits {
    values: 400_000,
    fields: &[
        FieldLimit { path: "pods", max: MAX_CONTAINERS, entries: "pods", fix: "split the gang" },
        FieldLimit {
            path: "taken",
            max: MAX_CONTAINERS,
            entries: "nodes",
            fix: "list only the allocation's",
        },
        FieldLimit {
            path: "tenants",
            max: MAX_GPUS,
            entries: "tenants",
            fix: "list only those that have GPUs",
        },
        FieldLimit { path: "exits", max: 1024, entries: "exits", fix: "send the rest later" },
        FieldLimit { path: "overuses", max: 1024, entries: "overuses", fix: "send the rest later" },
        labels("*require.labels"),
        labels("*prefer.labels"),
    ],
};

const fn labels(path: &'static str) -> FieldLimit {
    FieldLimit { path, max: MAX_LABELS, entries: "labels", fix: "ask for fewer" }
}

/// Limits the files that are parsed at once, since a parse can take many times its file's size.
static PARSE_PERMITS: Semaphore = Semaphore::const_new(4);
/// A file over this size takes two of the [`PARSE_PERMITS`].
const LARGE_FILE_BYTES: usize = 1 << 20;

/// Reads a JSON object of up to 64 KiB.
pub(super) async fn json<T: DeserializeOwned>(body: Body) -> Result<T, Problem> {
    json_up_to(body, SMALL_BODY_BYTES).await
}

pub(super) async fn json_up_to<T: DeserializeOwned>(
    body: Body,
    limit_bytes: usize,
) -> Result<T, Problem> {
    let body = BufferedBody::read(body, limit_bytes).await?;
    let text = body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&body);
    // Without this check, serde would also fill a struct from a list.
    if !starts_like_json_object(text) {
        return Err(Problem::malformed("the body must be a JSON object in UTF-8"));
    }
    // This pass also checks the syntax alone, since serde calls some wrong types bad syntax.
    match JSON_LIMITS.check_json(text) {
        Ok(()) => {}
        Err(error @ Error::Syntax { .. }) => return Err(Problem::malformed(error)),
        Err(error) => return Err(Problem::invalid(error)),
    }
    let mut deserializer = serde_json::Deserializer::from_slice(text);
    serde_path_to_error::deserialize(&mut deserializer)
        .map_err(|error| Problem::invalid(without_rust_terms(&shortened(error, MAX_DETAIL_CHARS))))
}

/// Reads a file such as a topology, and parses it on a blocking thread.
pub(super) async fn file<T: Send + 'static>(
    body: Body,
    parse: fn(&[u8]) -> Result<T, Error>,
) -> Result<T, Problem> {
    let body = BufferedBody::read(body, MAX_INPUT_BYTES).await?;
    let permit_count = if body.len() > LARGE_FILE_BYTES { 2 } else { 1 };
    let permits = throttle::acquire_many(&PARSE_PERMITS, permit_count).await?;
    // The parse holds the permits, since it goes on even if the caller disconnects.
    let run = move || {
        let _permits = permits;
        parse_file(&body, parse)
    };
    run_blocking(run).await?
}

/// Checks that a body is empty. A caller that sends one would believe that it had an effect.
pub(super) async fn empty(body: Body, why: &str) -> Result<(), Problem> {
    let body = BufferedBody::read(body, SMALL_BODY_BYTES).await?;
    match body.trim_ascii() {
        b"" | b"{}" | b"null" => Ok(()),
        _ => Err(Problem::invalid(format!("this route takes no body: {why}"))),
    }
}

fn parse_file<T>(body: &[u8], parse: fn(&[u8]) -> Result<T, Error>) -> Result<T, Problem> {
    let error = match parse(body) {
        Ok(parsed) => return Ok(parsed),
        Err(error) => error,
    };
    // `curl -d @file` strips the file's line breaks.
    let is_one_line = !body.trim_ascii().contains(&b'\n');
    if is_one_line && !starts_like_json_object(body) {
        return Err(Problem::invalid(format!(
            "{error}; the body has no line breaks, so with curl use --data-binary, not -d"
        )));
    }
    Err(Problem::invalid(error))
}

fn starts_like_json_object(text: &[u8]) -> bool {
    text.trim_ascii_start().starts_with(b"{")
}

/// Rewords one of serde's messages for a caller who does not know Rust.
fn without_rust_terms(message: &str) -> String {
    let mut message =
        message.replace("expected value", "expected a string").replace("f64", "a number");
    for type_name in ["usize", "u32", "u64"] {
        message = message.replace(type_name, "a whole number, not negative");
    }
    message
}
