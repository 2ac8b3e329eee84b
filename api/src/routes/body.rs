//! Reads request bodies, within a size and a time. The content type is not looked at, so that
//! a plain `curl -d` works.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use serde::de::{DeserializeOwned, IgnoredAny};

use tightknit_topology::{Error, MAX_INPUT_BYTES};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::problem::Problem;

const MAX_JSON_BYTES: usize = 64 << 10;
const DEADLINE: Duration = Duration::from_secs(15);

/// The KiB of all bodies over [`MAX_JSON_BYTES`] that are being read or parsed at one time.
static LARGE_BODIES: Semaphore = Semaphore::const_new(256 << 10);

/// Runs work that takes long, off the threads that serve.
pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| Problem::unavailable("the request could not be finished"))
}

/// Waits for one of the few turns at a costly kind of request.
pub(super) async fn turn(turns: &'static Semaphore) -> Result<SemaphorePermit<'static>, Problem> {
    let turn = tokio::time::timeout(DEADLINE, turns.acquire()).await.ok().and_then(Result::ok);
    turn.ok_or_else(|| Problem::busy("too many requests of this kind are in hand"))
}

async fn bytes(
    body: Body,
    limit_bytes: usize,
) -> Result<(Bytes, SemaphorePermit<'static>), Problem> {
    let too_large = || {
        let detail = format!(
            "the body is over this route's limit of {} KiB, or it broke off",
            limit_bytes >> 10
        );
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", detail)
    };
    if body.size_hint().lower() > limit_bytes as u64 {
        return Err(too_large());
    }
    let most_bytes = body.size_hint().upper().map_or(limit_bytes, |bytes| bytes as usize);
    let room = LARGE_BODIES.try_acquire_many(if most_bytes > MAX_JSON_BYTES {
        (most_bytes >> 10) as u32
    } else {
        0
    });
    let room = room.map_err(|_| Problem::busy("too many large bodies are on their way"))?;
    let late = |_| {
        let detail = format!("the body did not arrive within {} s", DEADLINE.as_secs());
        Problem::new(StatusCode::REQUEST_TIMEOUT, "too_slow", detail)
    };
    tokio::time::timeout(DEADLINE, axum::body::to_bytes(body, limit_bytes))
        .await
        .map_err(late)?
        .map(|bytes| (bytes, room))
        .map_err(|_| too_large())
}

/// Reads a file such as a topology, off the threads that serve.
pub(super) async fn file<T: Send + 'static>(
    body: Body,
    parse: fn(&[u8]) -> Result<T, Error>,
) -> Result<T, Problem> {
    let (input, room) = bytes(body, MAX_INPUT_BYTES).await?;
    let is_one_line =
        !input.trim_ascii().contains(&b'\n') && !input.trim_ascii_start().starts_with(b"{");
    let hint = if is_one_line {
        "; the body has no line breaks, so with curl use --data-binary, not -d"
    } else {
        ""
    };
    let (parsed, _) = off_thread(move || (parse(&input), room)).await?;
    parsed.map_err(|error| Problem::invalid(format!("{error}{hint}")))
}

/// Refuses a body that says anything, since the caller would believe it heeded.
pub(super) async fn none(body: Body, why: &str) -> Result<(), Problem> {
    match bytes(body, MAX_JSON_BYTES).await?.0.trim_ascii() {
        b"" | b"{}" | b"null" => Ok(()),
        _ => Err(Problem::invalid(format!("this route takes no body: {why}"))),
    }
}

pub(super) async fn json<T: DeserializeOwned>(body: Body) -> Result<T, Problem> {
    json_up_to(body, MAX_JSON_BYTES).await
}

pub(super) async fn json_up_to<T: DeserializeOwned>(
    body: Body,
    limit_bytes: usize,
) -> Result<T, Problem> {
    let (bytes, _room) = bytes(body, limit_bytes).await?;
    let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
    // serde would also fill a struct from a list.
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(Problem::malformed("the body must be a JSON object in UTF-8"));
    }
    // Syntax comes first and alone, since serde reports some values of the wrong type as bad syntax.
    serde_json::from_slice::<IgnoredAny>(text)
        .map_err(|error| Problem::malformed(format!("bad JSON: {error}")))?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text)).map_err(
        |error| {
            let message = error.to_string().replace("expected value", "expected a string");
            let number =
                |message: String, name| message.replace(name, "a whole number, not negative");
            Problem::invalid(["usize", "u32", "u64"].into_iter().fold(message, number))
        },
    )
}
