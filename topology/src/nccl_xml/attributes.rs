//! The attributes of an element, and the values that NCCL writes in them.

use std::ffi::c_ulong;

use quick_xml::events::BytesStart;

use crate::error::excerpt;
use crate::limits::MAX_NVLINKS;

const MAX_ATTRIBUTES: usize = 64;
/// Words of 32 bits, enough for 8,192 CPUs.
const MAX_CPU_MASK_WORDS: usize = 256;
const GIGATRANSFERS_BY_GENERATION: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];

/// The attributes of one element. An empty value counts as absent.
pub(super) struct Attributes(Vec<Attribute>);

struct Attribute {
    name: String,
    value: String,
}

impl Attributes {
    pub fn new(element: &BytesStart) -> Result<Self, String> {
        let mut attributes = Vec::new();
        for attribute in element.attributes() {
            let attribute = attribute.map_err(|error| error.to_string())?;
            let name: &str = attribute.key.as_ref();
            if attributes.len() == MAX_ATTRIBUTES {
                return Err(format!("an element has over {MAX_ATTRIBUTES} attributes"));
            }
            attributes.push(Attribute { name: name.into(), value: attribute.value.trim().into() });
        }
        Ok(Self(attributes))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        let attribute = self.0.iter().find(|attribute| attribute.name == name)?;
        if attribute.value.is_empty() { None } else { Some(&attribute.value) }
    }

    /// Reads an attribute if it is there. `expected` describes what `parse` accepts.
    pub fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(text) = self.get(name) else { return Ok(None) };
        match parse(text) {
            Some(value) => Ok(Some(value)),
            None => Err(format!("`{name}` is `{}`, not {expected}", excerpt(text))),
        }
    }
}

pub(super) fn parse_nvlink_count(text: &str) -> Option<u8> {
    text.parse().ok().filter(|&count| count <= MAX_NVLINKS)
}

/// Reads comma-separated words of 32 bits, the highest first, into a kernel-style mask.
pub(super) fn parse_cpu_mask(text: &str) -> Option<Vec<c_ulong>> {
    const WORDS_PER_LONG: usize = size_of::<c_ulong>() / size_of::<u32>();
    let word_count = text.split(',').count();
    if word_count > MAX_CPU_MASK_WORDS {
        return None;
    }
    let mut mask = vec![0; word_count.div_ceil(WORDS_PER_LONG)];
    for (index, word) in text.rsplit(',').enumerate() {
        let word = u32::from_str_radix(word, 16).ok()?;
        mask[index / WORDS_PER_LONG] |= c_ulong::from(word) << (32 * (index % WORDS_PER_LONG));
    }
    Some(mask)
}

/// Reads the PCIe generation from a speed such as `16.0 GT/s PCIe`.
pub(super) fn parse_generation(speed: &str) -> Option<u32> {
    let gigatransfers: f64 = speed.split([' ', 'G']).next()?.parse().ok()?;
    let index = GIGATRANSFERS_BY_GENERATION.iter().position(|&known| known == gigatransfers)?;
    Some(index as u32 + 1)
}
