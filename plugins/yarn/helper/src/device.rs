//! How a NodeManager names a GPU: by an id and a PCI address.

use std::fmt;
use std::str::FromStr;

use tightknit_topology::MAX_GPUS;
use tightknit_topology::shared::excerpt;

use crate::error::Error;

/// A GPU as the NodeManager has listed it since its start, written as in `0=00000000:3B:00.0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Device {
    /// The GPU's index at that start. When a GPU leaves the bus, indices shift and ids do not.
    pub(crate) id: usize,
    pub(crate) address: PciAddress,
}

impl Device {
    pub(crate) fn new(id: usize, address: &str) -> Option<Self> {
        if id >= MAX_GPUS {
            return None;
        }
        Some(Self { id, address: PciAddress::parse(address)? })
    }

    /// Reads an id and an address that have `separator` between them.
    pub(crate) fn parse(text: &str, separator: char) -> Option<Self> {
        let (id, address) = text.split_once(separator)?;
        Self::new(id.trim().parse().ok()?, address)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text, '=').ok_or_else(|| {
            Error::BadInput(format!(
                "`{}` is not an index below {MAX_GPUS} with a bus id, as in `0=00000000:3B:00.0`",
                excerpt(text)
            ))
        })
    }
}

/// Is kept as numbers, because `nvidia-smi` and the kernel differ in the case of an address and in
/// the width of its domain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

impl PciAddress {
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = Vec::new();
        for part in text.trim().split([':', '.']) {
            numbers.push(u32::from_str_radix(part, 16).ok()?);
        }
        let [domain, bus, device, function] = numbers.try_into().ok()?;
        Some(Self { domain, bus, device, function })
    }
}

/// Writes the address as the kernel does.
impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn both_spellings_name_one_device(id in 0..MAX_GPUS, domain: u16, bus: u8, slot in 0..32) {
            let device: Device = format!("{id}={domain:08X}:{bus:02X}:{slot:02X}.0").parse()?;
            let in_kernel = format!("{domain:04x}:{bus:02x}:{slot:02x}.0");
            prop_assert_eq!(device.id, id);
            prop_assert_eq!(device.address.to_string(), in_kernel);
        }

        #[test]
        fn any_text_is_refused_or_reads_back(
            text in "[0-9]{0,3}=?([0-9a-fG+]{0,9}[:.]){2,4}[0-9é]",
        ) {
            match text.parse::<Device>() {
                Ok(device) => {
                    let written = format!("{}={}", device.id, device.address);
                    prop_assert_eq!(written.parse::<Device>()?, device);
                }
                Err(error) => prop_assert!(error.to_string().contains("as in `0=")),
            }
        }
    }
}
