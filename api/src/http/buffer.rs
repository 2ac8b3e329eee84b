//! Takes a request's body into memory, within limits of size, of time, and of all bodies together.

use std::ops::Deref;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::problem::Problem;

/// A body up to this size does not count against [`LARGE_BODY_KIB`].
pub(crate) const SMALL_BODY_BYTES: usize = 64 << 10;
const DEADLINE: Duration = Duration::from_secs(15);

/// The memory for all large bodies that this process is reading or parsing, in KiB.
static LARGE_BODY_KIB: Semaphore = Semaphore::const_new(256 << 10);

/// A body in memory. A large one counts against the memory for all bodies until it is dropped.
pub struct BufferedBody {
    bytes: Vec<u8>,
    _memory: SemaphorePermit<'static>,
}

impl BufferedBody {
    /// Reads a body. One that announces more than `limit_bytes` is refused unread.
    pub async fn read(body: Body, limit_bytes: usize) -> Result<Self, Problem> {
        let announced = body.size_hint();
        if announced.lower() > limit_bytes as u64 {
            return Err(too_large(limit_bytes));
        }
        let most_bytes = announced.upper().map_or(limit_bytes, |bytes| bytes as usize);
        let large_bytes = if most_bytes > SMALL_BODY_BYTES { most_bytes } else { 0 };
        let memory = LARGE_BODY_KIB
            .try_acquire_many((large_bytes >> 10) as u32)
            .map_err(|_| Problem::busy("too many large bodies are on their way"))?;

        // A buffer that had to grow would for a moment take more than was reserved.
        let mut bytes = Vec::with_capacity(large_bytes);
        match tokio::time::timeout(DEADLINE, copy(body, &mut bytes, limit_bytes)).await {
            Ok(copied) => copied.map(|()| Self { bytes, _memory: memory }),
            Err(_elapsed) => {
                let detail = format!("the body did not arrive within {} s", DEADLINE.as_secs());
                Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "too_slow", detail))
            }
        }
    }
}

impl Deref for BufferedBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Copies each chunk as it arrives. A list of one-byte chunks would be far larger than the body.
async fn copy(body: Body, bytes: &mut Vec<u8>, limit_bytes: usize) -> Result<(), Problem> {
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        match chunk {
            Ok(chunk) if bytes.len() + chunk.len() <= limit_bytes => {
                bytes.extend_from_slice(&chunk)
            }
            _ => return Err(too_large(limit_bytes)),
        }
    }
    Ok(())
}

fn too_large(limit_bytes: usize) -> Problem {
    let limit_kib = limit_bytes >> 10;
    let detail = format!("the body is over this route's limit of {limit_kib} KiB, or it broke off");
    Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", detail)
}
