//! How a NodeManager names a GPU.

use std::fmt;
use std::str::FromStr;

use tightknit_topology::MAX_GPUS;
use tightknit_topology::shared::excerpt;

use crate::Error;

/// A GPU as the NodeManager has listed it since its start, written as in `0=00000000:3B:00.0`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Device {
    /// Its index at that time. Indices move up when a GPU leaves the bus.
    pub(crate) id: usize,
    pub(crate) address: Address,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let device = text.split_once('=').and_then(|(id, address)| Self::read(id, address));
        device.ok_or_else(|| {
            Error::BadInput(format!(
                "`{}` is not an index below {MAX_GPUS} with a bus id, as in `0=00000000:3B:00.0`",
                excerpt(text)
            ))
        })
    }
}

impl Device {
    pub(crate) fn new(id: usize, address: &str) -> Option<Self> {
        Some(Self { id, address: Address::read(address)? }).filter(|_| id < MAX_GPUS)
    }

    pub(crate) fn read(id: &str, address: &str) -> Option<Self> {
        Self::new(id.trim().parse().ok()?, address)
    }
}

/// A PCI address. `nvidia-smi` and the kernel differ in its case and in the width of its domain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Address([u32; 4]);

impl Address {
    pub fn read(text: &str) -> Option<Self> {
        let numbers = text.trim().split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
        Some(Self(numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?))
    }
}

/// As the kernel writes it.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [domain, bus, device, function] = self.0;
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
            prop_assert_eq!(device.id, id);
            prop_assert_eq!(device.address.to_string(), format!("{domain:04x}:{bus:02x}:{slot:02x}.0"));
        }

        #[test]
        fn any_text_is_refused_or_reads_back(text in "[0-9]{0,3}=?([0-9a-fG+]{0,9}[:.]){2,4}[0-9é]") {
            match text.parse::<Device>() {
                Ok(device) => prop_assert_eq!(format!("{}={}", device.id, device.address).parse::<Device>()?, device),
                Err(error) => prop_assert!(error.to_string().contains("as in `0=")),
            }
        }
    }
}
