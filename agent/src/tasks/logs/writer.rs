//! Writes a task's log, and keeps it within its limit.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

use super::{HEADER_BYTES, MAX_RECORD_BYTES, RECORD_HEADER_BYTES, Stream, TAIL_BYTES};

/// A log is cut only at offsets about this far apart, so that few need to be remembered.
const CUT_INTERVAL_BYTES: u64 = 64 << 10;
const CUT_OFF_NOTE: &str = "\ntightknit: the log has reached its limit, and this node's file system \
                            cannot drop its start, so the rest of the output is left out\n";

pub(in crate::tasks) struct LogWriter {
    file: File,
    max_bytes: u64,
    first: u64,
    end: u64,
    /// Offsets of records, at which the log can be cut.
    cuts: VecDeque<u64>,
    /// The offset of each record that has some of the tail.
    latest: VecDeque<u64>,
    is_cut_off: bool,
}

impl LogWriter {
    /// Makes the file of an empty log.
    pub fn create_file(path: &Path) -> io::Result<File> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all_at(&HEADER_BYTES.to_le_bytes(), 0)?;
        Ok(file)
    }

    /// `file` must come from [`Self::create_file`].
    pub fn new(file: File, max_bytes: u64) -> Self {
        Self {
            file,
            max_bytes,
            first: HEADER_BYTES,
            end: HEADER_BYTES,
            cuts: VecDeque::new(),
            latest: VecDeque::new(),
            is_cut_off: false,
        }
    }

    /// After a failure the log takes no more output, so it never has a gap.
    pub fn append(&mut self, stream: Stream, output: &[u8]) -> io::Result<()> {
        self.append_records(stream, output).inspect_err(|error| self.cut_off_after(error))
    }

    fn append_records(&mut self, stream: Stream, mut output: &[u8]) -> io::Result<()> {
        while !output.is_empty() && !self.is_cut_off {
            let (record, rest) = output.split_at(record_length(output));
            self.write_record(stream, record)?;
            if self.end - self.first > self.max_bytes {
                self.drop_oldest(self.max_bytes - self.max_bytes / 8)?;
            }
            output = rest;
        }
        Ok(())
    }

    /// Ends the log with the cause. A log that meets a full disk gives back most of its room, or
    /// else every later job on the node would fail too. Each step may fail, and none is needed.
    fn cut_off_after(&mut self, error: &io::Error) {
        // Part of a record may have been written.
        let _ = self.file.set_len(self.end);
        if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
            let _ = self.drop_oldest((self.end - self.first) / 4);
        }
        let note = format!("\ntightknit: cannot write the job's log: {error}\n");
        let _ = self.write_record(Stream::Stderr, note.as_bytes());
        self.is_cut_off = true;
    }

    /// The offset of a record from which on the log has its tail.
    pub fn tail_offset(&self) -> u64 {
        self.latest.front().copied().unwrap_or(self.end)
    }

    fn write_record(&mut self, stream: Stream, output: &[u8]) -> io::Result<()> {
        let mut record = Vec::with_capacity(RECORD_HEADER_BYTES + output.len());
        record.push(stream as u8);
        record.extend((output.len() as u32).to_le_bytes());
        record.extend(output);
        self.file.write_all_at(&record, self.end)?;

        if self.end >= self.cuts.back().unwrap_or(&self.first) + CUT_INTERVAL_BYTES {
            self.cuts.push_back(self.end);
        }
        self.latest.push_back(self.end);
        self.end += record.len() as u64;
        // Twice the tail's size leaves room for the records' headers.
        while self.latest.get(1).is_some_and(|&second| self.end - second >= 2 * TAIL_BYTES as u64) {
            self.latest.pop_front();
        }
        Ok(())
    }

    /// Cuts the log down to about `kept_bytes`.
    fn drop_oldest(&mut self, kept_bytes: u64) -> io::Result<()> {
        let wanted = self.end - kept_bytes;
        let mut first = self.first;
        while first < wanted
            && let Some(cut) = self.cuts.pop_front()
        {
            first = cut;
        }
        if first == self.first {
            return Ok(());
        }
        // The header comes first, so that a reader can tell that what it has read was being dropped.
        self.file.write_all_at(&first.to_le_bytes(), 0)?;
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        match fallocate(&self.file, flags, HEADER_BYTES as i64, (first - HEADER_BYTES) as i64) {
            Ok(()) => self.first = first,
            Err(Errno::EOPNOTSUPP) => {
                self.file.write_all_at(&self.first.to_le_bytes(), 0)?;
                self.write_record(Stream::Stderr, CUT_OFF_NOTE.as_bytes())?;
                self.is_cut_off = true;
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

/// How much of some output goes into the next record. A record ends with a line where it can.
fn record_length(output: &[u8]) -> usize {
    if output.len() <= MAX_RECORD_BYTES {
        return output.len();
    }
    let last_line_end = output[..MAX_RECORD_BYTES].iter().rposition(|&byte| byte == b'\n');
    last_line_end.map_or(MAX_RECORD_BYTES, |position| position + 1)
}
