//! Reads a task's log, while it is written or afterwards.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tightknit_client::Chunk;

use super::{HEADER_BYTES, MAX_RECORD_BYTES, RECORD_HEADER_BYTES, Stream, TAIL_BYTES};

/// How much one read takes in: enough for the largest record.
const READ_BYTES: usize = RECORD_HEADER_BYTES + MAX_RECORD_BYTES;

pub(super) struct Record {
    pub stream: Stream,
    pub bytes: Vec<u8>,
}

impl Record {
    pub fn into_chunk(self) -> Chunk {
        let mut chunk = Chunk::default();
        chunk.stderr = self.stream == Stream::Stderr;
        chunk.base64 = BASE64_STANDARD.encode(self.bytes);
        chunk
    }
}

pub(super) struct LogReader {
    file: File,
    offset: u64,
}

impl LogReader {
    /// `offset` is 0, or what [`Self::offset`] gave an earlier reader.
    pub fn open(path: &Path, offset: u64) -> io::Result<Self> {
        Ok(Self { file: File::open(path)?, offset: offset.max(HEADER_BYTES) })
    }

    /// Where the next record begins.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Where the log ends at present.
    pub fn end(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// The next records; none if no more is written yet. A note stands for output that is dropped.
    pub fn read(&mut self) -> io::Result<Vec<Record>> {
        let unread = self.end()?.saturating_sub(self.offset).min(READ_BYTES as u64);
        if unread == 0 {
            return Ok(Vec::new());
        }
        let mut buffer = vec![0; unread as usize];
        self.file.read_exact_at(&mut buffer, self.offset)?;

        // The header is read afterwards, in case the records were dropped meanwhile.
        let mut header = [0; HEADER_BYTES as usize];
        self.file.read_exact_at(&mut header, 0)?;
        let first = u64::from_le_bytes(header);
        if first > self.offset {
            let note = dropped_note(first - self.offset);
            self.offset = first;
            return Ok(vec![note]);
        }

        let mut records = Vec::new();
        let mut rest = buffer.as_slice();
        while let Some((record, after)) = split_record(rest) {
            records.push(record);
            rest = after;
        }
        self.offset += (buffer.len() - rest.len()) as u64;
        Ok(records)
    }
}

/// The first record of some bytes and what follows it; `None` unless they have the whole of one.
fn split_record(bytes: &[u8]) -> Option<(Record, &[u8])> {
    let (&[stream, ref length @ ..], rest) = bytes.split_first_chunk::<RECORD_HEADER_BYTES>()?;
    let stream =
        [Stream::Stdout, Stream::Stderr].into_iter().find(|&known| known as u8 == stream)?;
    let (output, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    Some((Record { stream, bytes: output.to_vec() }, rest))
}

fn dropped_note(bytes: u64) -> Record {
    let note = format!(
        "tightknit: {} KiB of output were dropped here, since the log passed its limit or filled \
         its disk; submit with --output to keep all\n",
        bytes.div_ceil(1024)
    );
    Record { stream: Stream::Stderr, bytes: note.into_bytes() }
}

/// The last few kilobytes of a log that is whole, from `offset` on.
pub(in crate::tasks) fn read_tail(path: &Path, offset: u64) -> io::Result<String> {
    let mut reader = LogReader::open(path, offset)?;
    let mut bytes = Vec::new();
    loop {
        let records = reader.read()?;
        if records.is_empty() {
            let tail = &bytes[bytes.len().saturating_sub(TAIL_BYTES)..];
            return Ok(String::from_utf8_lossy(tail).into_owned());
        }
        bytes.extend(records.into_iter().flat_map(|record| record.bytes));
    }
}
