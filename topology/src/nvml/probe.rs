//! What the driver says of one GPU right now: its faults, its processes and its MIG instances.
//! Discovery and the agent's probes both ask here, so they agree.

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings as sys;

pub use super::capabilities::capability_major;
pub use super::mig::{MigDevice, mig_devices};
use super::raw::{self, FabricInfo};
pub use super::raw::{XidEvent, next_xid};
pub use crate::driver_fault::DriverFault;
use crate::driver_fault::recovery;

/// The GPU's faults, the gravest first. A call that the driver or the GPU lacks finds none.
pub fn driver_faults(device: &Device) -> Vec<DriverFault> {
    let mut faults = Vec::new();
    if let Some(action) = recovery_action(device)
        && action != recovery::NONE
    {
        faults.push(DriverFault::RecoveryAction(action));
    }
    if let Some(rows) = raw::remapped_rows(device) {
        if rows.has_failed {
            faults.push(DriverFault::RowRemapFailed);
        }
        if rows.is_pending {
            faults.push(DriverFault::RowRemapPending);
        }
    }
    if device.are_pages_pending_retired().unwrap_or(false) {
        faults.push(DriverFault::PageRetirementPending);
    }
    if let Some(fabric) = raw::fabric_info(device) {
        faults.extend(fabric_fault(&fabric));
    }
    faults.sort_unstable();
    faults
}

/// Whether the driver can say if this GPU needs a reset. Older drivers leave that to the Xid.
pub fn reports_recovery_action(device: &Device) -> bool {
    recovery_action(device).is_some()
}

fn recovery_action(device: &Device) -> Option<u32> {
    raw::field(device, sys::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 0)
}

fn fabric_fault(fabric: &FabricInfo) -> Option<DriverFault> {
    match fabric.state {
        sys::NVML_GPU_FABRIC_STATE_NOT_STARTED => return Some(DriverFault::FabricNotStarted),
        sys::NVML_GPU_FABRIC_STATE_IN_PROGRESS => return Some(DriverFault::FabricInProgress),
        sys::NVML_GPU_FABRIC_STATE_COMPLETED => {}
        // The GPU is on no fabric.
        _ => return None,
    }
    if fabric.status != sys::nvmlReturn_enum_NVML_SUCCESS {
        return Some(DriverFault::FabricFailed(fabric.status));
    }
    let route_unhealthy = fabric.health_mask
        >> sys::NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY
        & sys::NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_ROUTE_UNHEALTHY;
    let is_unhealthy = fabric.health_summary == sys::NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY
        || route_unhealthy == sys::NVML_GPU_FABRIC_HEALTH_MASK_ROUTE_UNHEALTHY_TRUE;
    is_unhealthy.then_some(DriverFault::FabricUnhealthy)
}

/// What the driver says of a GPU's compute processes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Processes {
    /// It has none.
    None,
    /// It has at least one.
    Some,
    /// This driver or GPU never lists them, as on some virtual GPUs.
    Unsupported,
    /// The call failed with this message.
    Failed(String),
}

/// Asks by the newest version of the call that the driver has.
pub fn processes(device: &Device) -> Processes {
    let is_absent = |answer: &Result<bool, NvmlError>| {
        matches!(answer, Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound))
    };
    let mut answer = device.running_compute_processes_count().map(|count| count > 0);
    if is_absent(&answer) {
        answer = device.running_compute_processes_count_v2().map(|count| count > 0);
    }
    if is_absent(&answer) {
        answer = raw::has_compute_process(device);
    }
    match answer {
        Ok(false) => Processes::None,
        Ok(true) => Processes::Some,
        Err(NvmlError::NotSupported | NvmlError::FunctionNotFound) => Processes::Unsupported,
        Err(error) => Processes::Failed(error.to_string()),
    }
}
