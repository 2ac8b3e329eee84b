//! Puts values on a stream of bytes. A frame is a little-endian `u32` length, then MessagePack.

use serde::Serialize;
use serde::de::DeserializeOwned;

const LENGTH_BYTES: usize = size_of::<u32>();
/// Limits the recursion that skips an unknown field. No frame of ours is nested deeply.
const MAX_NESTING: usize = 16;

/// The bytes are not a frame of the expected type, or announce one past the limit.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Garbled;

/// One frame that holds `value`.
pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::new();
    append(&mut frame, value);
    frame
}

/// Adds a frame that holds `value` to the end of `stream`.
pub(crate) fn append(stream: &mut Vec<u8>, value: &impl Serialize) {
    let start = stream.len();
    stream.extend([0; LENGTH_BYTES]);
    rmp_serde::encode::write_named(stream, value).expect("our own types always encode");
    let len = (stream.len() - start - LENGTH_BYTES) as u32;
    stream[start..][..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
}

/// How long `stream` must be to hold its first frame, as far as can be told yet.
pub(crate) fn needed_bytes(stream: &[u8], limit: usize) -> Result<usize, Garbled> {
    let len = stream.first_chunk().map_or(0, |len| u32::from_le_bytes(*len) as usize);
    if len > limit { Err(Garbled) } else { Ok(LENGTH_BYTES + len) }
}

/// Takes the first frame off `stream`, if all of it is there.
pub(crate) fn take<T: DeserializeOwned>(
    stream: &mut &[u8],
    limit: usize,
) -> Result<Option<T>, Garbled> {
    let frame_bytes = needed_bytes(stream, limit)?;
    let Some(frame) = stream.split_off(..frame_bytes) else { return Ok(None) };
    let mut decoder = rmp_serde::Deserializer::from_read_ref(&frame[LENGTH_BYTES..]);
    decoder.set_max_depth(MAX_NESTING);
    T::deserialize(&mut decoder).map(Some).map_err(|_| Garbled)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_absurd_length_is_refused_before_its_bytes_come() {
        assert_eq!(take::<String>(&mut &[0xFF; 4][..], 1 << 20), Err(Garbled));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_survive_any_cut(texts: Vec<String>, cut: prop::sample::Index) {
            let mut stream = Vec::new();
            for text in &texts {
                append(&mut stream, text);
            }
            let mut taken = Vec::new();
            let mut start = 0;
            for end in [cut.index(stream.len() + 1), stream.len()] {
                let mut rest = &stream[start..end];
                taken.extend(std::iter::from_fn(|| take::<String>(&mut rest, 1000).unwrap()));
                start = end - rest.len();
            }
            prop_assert_eq!(taken, texts);
        }
    }
}
