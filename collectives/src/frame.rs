//! Values on a stream of bytes: a little-endian `u32` length, then MessagePack.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) const LENGTH_BYTES: usize = size_of::<u32>();

/// The bytes are not a frame of the expected type, or announce one past the limit.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Garbled;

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
    let Some(frame) = stream.split_off(..needed_bytes(stream, limit)?) else { return Ok(None) };
    let mut decoder = rmp_serde::Deserializer::from_read_ref(&frame[LENGTH_BYTES..]);
    // Skipping an unknown field recurses, and no frame of ours is nested deeply.
    decoder.set_max_depth(16);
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
            texts.iter().for_each(|text| append(&mut stream, text));
            let (mut taken, mut start) = (Vec::new(), 0);
            for end in [cut.index(stream.len() + 1), stream.len()] {
                let mut rest = &stream[start..end];
                taken.extend(std::iter::from_fn(|| take::<String>(&mut rest, 1000).unwrap()));
                start = end - rest.len();
            }
            prop_assert_eq!(taken, texts);
        }
    }
}
