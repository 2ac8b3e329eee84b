//! Reads request bodies, within limits of size and time. The content type is ignored, so that a
//! plain `curl -d` works.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use serde::de::{DeserializeOwned, IgnoredAny};
use tightknit_topology::{Error, MAX_INPUT_BYTES};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::throttle::run_blocking;
use crate::problem::Problem;

/// The limit of a body, unless its route sets another.
const DEFAULT_LIMIT_BYTES: usize = 64 << 10;
const DEADLINE: Duration = Duration::from_secs(15);

/// The memory for all bodies over [`DEFAULT_LIMIT_BYTES`] that are being read or parsed, in KiB.
static LARGE_BODY_KIB: Semaphore = Semaphore::const_new(256 << 10);

/// A body in memory. It counts against [`LARGE_BODY_KIB`] until it is dropped.
struct BufferedBody {
    bytes: Bytes,
    _memory: SemaphorePermit<'static>,
}

/// Reads a JSON object of up to 64 KiB.
pub(super) async fn json<T: DeserializeOwned>(body: Body) -> Result<T, Problem> {
    json_up_to(body, DEFAULT_LIMIT_BYTES).await
}

pub(super) async fn json_up_to<T: DeserializeOwned>(
    body: Body,
    limit_bytes: usize,
) -> Result<T, Problem> {
    let body = buffer(body, limit_bytes).await?;
    let text = body.bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&body.bytes);
    // Without this check, serde would also fill a struct from a list.
    if !starts_like_json_object(text) {
        return Err(Problem::malformed("the body must be a JSON object in UTF-8"));
    }
    // Check the syntax by itself first, since serde reports some wrong types as bad syntax.
    if let Err(error) = serde_json::from_slice::<IgnoredAny>(text) {
        return Err(Problem::malformed(format!("bad JSON: {error}")));
    }
    let mut deserializer = serde_json::Deserializer::from_slice(text);
    serde_path_to_error::deserialize(&mut deserializer)
        .map_err(|error| Problem::invalid(without_rust_terms(&error.to_string())))
}

/// Reads a file such as a topology, and parses it on a blocking thread.
pub(super) async fn file<T: Send + 'static>(
    body: Body,
    parse: fn(&[u8]) -> Result<T, Error>,
) -> Result<T, Problem> {
    let body = buffer(body, MAX_INPUT_BYTES).await?;
    run_blocking(move || parse_file(body, parse)).await?
}

/// Checks that a body is empty. A caller that sends one would believe that it had an effect.
pub(super) async fn empty(body: Body, why: &str) -> Result<(), Problem> {
    let body = buffer(body, DEFAULT_LIMIT_BYTES).await?;
    match body.bytes.trim_ascii() {
        b"" | b"{}" | b"null" => Ok(()),
        _ => Err(Problem::invalid(format!("this route takes no body: {why}"))),
    }
}

async fn buffer(body: Body, limit_bytes: usize) -> Result<BufferedBody, Problem> {
    let announced = body.size_hint();
    if announced.lower() > limit_bytes as u64 {
        return Err(too_large(limit_bytes));
    }
    let memory = reserve_memory(announced.upper().map_or(limit_bytes, |bytes| bytes as usize))?;
    match tokio::time::timeout(DEADLINE, axum::body::to_bytes(body, limit_bytes)).await {
        Ok(Ok(bytes)) => Ok(BufferedBody { bytes, _memory: memory }),
        Ok(Err(_)) => Err(too_large(limit_bytes)),
        Err(_elapsed) => {
            let detail = format!("the body did not arrive within {} s", DEADLINE.as_secs());
            Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "too_slow", detail))
        }
    }
}

fn reserve_memory(bytes: usize) -> Result<SemaphorePermit<'static>, Problem> {
    let kib = if bytes > DEFAULT_LIMIT_BYTES { bytes >> 10 } else { 0 };
    let permit = LARGE_BODY_KIB.try_acquire_many(kib as u32);
    permit.map_err(|_| Problem::busy("too many large bodies are on their way"))
}

fn too_large(limit_bytes: usize) -> Problem {
    let limit_kib = limit_bytes >> 10;
    let detail = format!("the body is over this route's limit of {limit_kib} KiB, or it broke off");
    Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", detail)
}

fn parse_file<T>(body: BufferedBody, parse: fn(&[u8]) -> Result<T, Error>) -> Result<T, Problem> {
    let error = match parse(&body.bytes) {
        Ok(parsed) => return Ok(parsed),
        Err(error) => error,
    };
    // `curl -d @file` strips the file's line breaks.
    let is_one_line = !body.bytes.trim_ascii().contains(&b'\n');
    if is_one_line && !starts_like_json_object(&body.bytes) {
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
    let mut message = message.replace("expected value", "expected a string");
    for type_name in ["usize", "u32", "u64"] {
        message = message.replace(type_name, "a whole number, not negative");
    }
    message
}
