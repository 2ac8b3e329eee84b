//! A task's log: one file that its supervisor writes, and that the agent reads for each reader.
//!
//! ```text
//! offset of the first record (8 bytes) │ hole │ record │ record │ …
//! a record:  stream (1 byte) │ length (4 bytes) │ output
//! ```
//!
//! Numbers are little-endian. A log that passes its limit drops its oldest records by punching a
//! hole. So a record's offset never changes, and a reader can go on from any offset that it was
//! given. The format must stay readable, since a supervisor outlasts an upgrade of its agent.

mod kept;
mod offer;
mod reader;
mod sender;
mod writer;

pub(super) use kept::KeptLogs;
pub(super) use offer::offer;
pub(super) use reader::read_tail;
pub(super) use sender::LogSenders;
pub(super) use writer::LogWriter;

const HEADER_BYTES: u64 = 8;
const RECORD_HEADER_BYTES: usize = 5;
/// The most output in one record. Longer lines may be broken by another node's.
const MAX_RECORD_BYTES: usize = 64 << 10;
/// How much of a failed task's output is sent to the service.
const TAIL_BYTES: usize = 8 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stream {
    Stdout = 1,
    Stderr = 2,
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::reader::{LogReader, Record};
    use super::*;

    fn read_all(reader: &mut LogReader) -> Vec<Record> {
        let batches = std::iter::repeat_with(|| reader.read().unwrap());
        batches.take_while(|records| !records.is_empty()).flatten().collect()
    }

    #[test]
    fn a_log_past_its_limit_keeps_its_end_and_says_what_it_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut writer = LogWriter::new(LogWriter::create_file(&path).unwrap(), 1 << 20);
        for number in 0..8000 {
            writer.append(Stream::Stdout, format!("{number:01000}\n").as_bytes()).unwrap();
        }
        assert!(fs::metadata(&path).unwrap().blocks() * 512 < 1100 << 10);

        let records = read_all(&mut LogReader::open(&path, 0).unwrap());
        let texts =
            Vec::from_iter(records.iter().map(|record| str::from_utf8(&record.bytes).unwrap()));
        assert!(texts[0].contains("of output were dropped"), "{}", texts[0]);
        let numbers =
            Vec::from_iter(texts[1..].iter().map(|text| text.trim().parse::<usize>().unwrap()));
        assert!(numbers.len() > 700 && numbers == Vec::from_iter(8000 - numbers.len()..8000));
        let tail = read_tail(&path, writer.tail_offset()).unwrap();
        assert_eq!((tail.len(), tail.ends_with("7999\n")), (TAIL_BYTES, true));
    }

    proptest! {
        #![proptest_config(Config {
            cases: 32,
            rng_seed: RngSeed::Fixed(7450),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn readers_that_stop_and_go_on_get_each_stream_whole(
            writes in prop::collection::vec((any::<bool>(), any::<u8>(), 0..150_000usize), 0..8),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("log");
            let mut writer = LogWriter::new(LogWriter::create_file(&path).unwrap(), u64::MAX);
            let mut written = [Vec::new(), Vec::new()];
            let mut read = [Vec::new(), Vec::new()];
            let mut offset = 0;
            for (is_stderr, byte, length) in writes {
                let stream = if is_stderr { Stream::Stderr } else { Stream::Stdout };
                writer.append(stream, &vec![byte; length]).unwrap();
                written[usize::from(is_stderr)].extend(vec![byte; length]);

                let mut reader = LogReader::open(&path, offset).unwrap();
                for record in read_all(&mut reader) {
                    read[usize::from(record.stream == Stream::Stderr)].extend(record.bytes);
                }
                offset = reader.offset();
            }
            prop_assert!(read == written);
        }
    }
}
