//! Host operations that are matched by key, not by order: objects, commands and batches.

mod batch;
mod commands;
mod objects;
mod operation;
mod partial;

pub use batch::{Batch, BatchPlan, Source};
pub use commands::Commands;
pub use objects::{Context, Route};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// MessagePack's limit for one string or array. A list of objects has none.
const MAX_OBJECT_BYTES: usize = u32::MAX as usize;
/// Far above real data, and well within a thread's stack.
const MAX_NESTING: usize = 256;

fn encode<'a, T: Serialize + ?Sized + 'a>(
    objects: impl IntoIterator<Item = &'a T>,
) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    for object in objects {
        let start = bytes.len();
        rmp_serde::encode::write_named(&mut bytes, object)
            .map_err(|error| Error::Argument(format!("cannot serialise the object: {error}")))?;
        if bytes.len() - start > MAX_OBJECT_BYTES {
            return Err(Error::Argument(
                "one object may take 4 GiB at most; send it as a list of parts".into(),
            ));
        }
    }
    Ok(bytes)
}

/// The objects that `sender` encoded.
fn decode<T: DeserializeOwned>(
    mut bytes: &[u8],
    sender: usize,
) -> impl Iterator<Item = Result<T, Error>> {
    std::iter::from_fn(move || {
        let mut decoder = (!bytes.is_empty()).then(|| rmp_serde::Deserializer::new(&mut bytes))?;
        decoder.set_max_depth(MAX_NESTING);
        Some(T::deserialize(&mut decoder).map_err(|error| Error::Decode {
            rank: sender,
            expected: std::any::type_name::<T>(),
            problem: error.to_string(),
        }))
    })
}
