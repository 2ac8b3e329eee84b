//! Turns a program's objects into bytes and back: one MessagePack value after another.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// MessagePack's limit for one string or array. A list of objects has no limit.
const MAX_OBJECT_BYTES: usize = u32::MAX as usize;
/// Far above real data, and well within a thread's stack.
const MAX_NESTING: usize = 256;

pub(super) fn encode<'a, T: Serialize + ?Sized + 'a>(
    objects: impl IntoIterator<Item = &'a T>,
) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    for object in objects {
        let start = bytes.len();
        rmp_serde::encode::write_named(&mut bytes, object)
            .map_err(|error| Error::Argument(format!("cannot serialise the object: {error}")))?;
        if bytes.len() - start > MAX_OBJECT_BYTES {
            let problem = "one object may take 4 GiB at most; send it as a list of parts";
            return Err(Error::Argument(problem.into()));
        }
    }
    Ok(bytes)
}

/// The objects that the rank `sender` encoded.
pub(super) fn decode<T: DeserializeOwned>(
    mut bytes: &[u8],
    sender: usize,
) -> Result<Vec<T>, Error> {
    let mut objects = Vec::new();
    while !bytes.is_empty() {
        let mut decoder = rmp_serde::Deserializer::new(&mut bytes);
        decoder.set_max_depth(MAX_NESTING);
        let object = T::deserialize(&mut decoder).map_err(|error| Error::Decode {
            rank: sender,
            expected: std::any::type_name::<T>(),
            problem: error.to_string(),
        })?;
        objects.push(object);
    }
    Ok(objects)
}
