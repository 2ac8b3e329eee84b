//! States of the driver in which a GPU cannot run CUDA or needs a reset.

use std::fmt;

/// NVML's numbers for the recovery actions. The bindings lack the later ones.
pub(crate) mod recovery {
    pub const NONE: u32 = 0;
    pub const GPU_RESET: u32 = 1;
    pub const NODE_REBOOT: u32 = 2;
    pub const DRAIN_P2P: u32 = 3;
    pub const DRAIN_AND_RESET: u32 = 4;
    pub const RECOVER_IMEX_DOMAIN: u32 = 5;
    pub const BUS_RESET: u32 = 6;
    pub const SYSTEM_REBOOT: u32 = 7;
}

/// Why the driver says that a GPU must not be used. It lasts until the cause is mended, so it can
/// be read at any time, unlike an Xid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriverFault {
    /// A bad memory row could not be replaced.
    RowRemapFailed,
    /// The driver asks for the recovery action with this number.
    RecoveryAction(u32),
    /// A bad memory row is replaced at the next reset.
    RowRemapPending,
    /// A bad memory page is retired at the next reset. GPUs before Ampere do this in place of
    /// remapping rows.
    PageRetirementPending,
    /// The GPU has not begun to register with the NVLink fabric.
    FabricNotStarted,
    /// The GPU is still registering with the NVLink fabric.
    FabricInProgress,
    /// Registering with the NVLink fabric ended with this NVML error.
    FabricFailed(u32),
    /// The GPU has registered, and the fabric calls it or its routes unhealthy.
    FabricUnhealthy,
}

/// At most 60 characters, which is what an agent reports of a reason.
impl fmt::Display for DriverFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::RowRemapFailed => f.write_str("a row remap has failed"),
            Self::RecoveryAction(action) => {
                write!(f, "the driver's recovery action is {}", action_name(action))
            }
            Self::RowRemapPending => f.write_str("a row remap is pending until a reset"),
            Self::PageRetirementPending => {
                f.write_str("a page retirement is pending until a reset")
            }
            Self::FabricNotStarted => f.write_str("its fabric registration has not started"),
            Self::FabricInProgress => f.write_str("its fabric registration is still in progress"),
            Self::FabricFailed(status) => {
                write!(f, "its fabric registration failed with NVML error {status}")
            }
            Self::FabricUnhealthy => f.write_str("its NVLink fabric is unhealthy"),
        }
    }
}

fn action_name(action: u32) -> String {
    let name = match action {
        recovery::GPU_RESET => "a GPU reset",
        recovery::NODE_REBOOT | recovery::SYSTEM_REBOOT => "a reboot",
        recovery::DRAIN_P2P => "to drain P2P traffic",
        recovery::DRAIN_AND_RESET => "to drain and reset",
        recovery::RECOVER_IMEX_DOMAIN => "to recover the IMEX domain",
        recovery::BUS_RESET => "a PCIe bus reset",
        _ => return format!("number {action}"),
    };
    name.into()
}
