//! What each Xid, the driver's error code, means for its GPU.

use std::collections::BTreeMap;

/// What an Xid means for its GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum XidClass {
    /// A job's own fault, or only a notice.
    Ignore,
    /// The GPU is out until a probe finds nothing wrong with it.
    Transient,
    /// The GPU is out until it has been reset or repaired and the watcher is started again.
    Hardware,
    /// The Xid alone does not say whether the GPU needs a reset. It is transient where the driver
    /// reports a recovery action, which a probe reads, and else hardware.
    DriverDecides,
}

/// NVIDIA's catalogue says "restart the application", and the job's own commands or addresses are
/// the cause.
const APPLICATION_FAULTS: [u64; 7] = [11, 13, 25, 31, 32, 68, 69];
/// The catalogue says "ignore". Xid 45 follows a killed job or another Xid.
const NOTICES: [u64; 20] =
    [37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161];
/// The catalogue says "reset the GPU" or "restart the machine". It says so of Xid 109 too, but a
/// job can cause that one, and NVIDIA's device plugin ignores it; so it is left transient.
const NEEDS_RESET: [u64; 15] =
    [46, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158];
/// Double-bit ECC errors, power, and errors of NVLink before its fifth generation.
const HAS_OWN_PROCEDURE: [u64; 5] = [48, 54, 74, 171, 172];
/// Xids 144 to 150 are NVLink errors, of which about half are harmless by a sub-code that NVML's
/// events lack. Xid 154 says that the recovery action has changed.
const DRIVER_DECIDES: [u64; 8] = [144, 145, 146, 147, 148, 149, 150, 154];

/// The class of every Xid: from NVIDIA's Xid catalogue, but for a site's overrides.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct XidClasses {
    overrides: BTreeMap<u64, XidClass>,
}

impl XidClasses {
    /// Overrides the class of one Xid.
    pub fn set(&mut self, xid: u64, class: XidClass) {
        self.overrides.insert(xid, class);
    }

    /// The class of an Xid.
    pub fn of(&self, xid: u64) -> XidClass {
        if let Some(&class) = self.overrides.get(&xid) {
            class
        } else if APPLICATION_FAULTS.contains(&xid) || NOTICES.contains(&xid) {
            XidClass::Ignore
        } else if NEEDS_RESET.contains(&xid) || HAS_OWN_PROCEDURE.contains(&xid) {
            XidClass::Hardware
        } else if DRIVER_DECIDES.contains(&xid) {
            XidClass::DriverDecides
        } else {
            XidClass::Transient
        }
    }
}
