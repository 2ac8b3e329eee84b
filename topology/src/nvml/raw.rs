//! The calls that nvml-wrapper 0.13 lacks or gets wrong. An old driver may lack any of them.
#![allow(unsafe_code)]

use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::{Device, EventSet, Nvml};
use nvml_wrapper_sys::bindings as sys;

const SUCCESS: sys::nvmlReturn_t = sys::nvmlReturn_enum_NVML_SUCCESS;
/// What an event has in place of an id if it concerns no single instance.
const NO_INSTANCE: u32 = u32::MAX;
/// NVML tells a struct's version by its size, with the version's number in the top byte.
const FABRIC_INFO_V2: u32 = size_of::<sys::nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;
const FABRIC_INFO_V3: u32 = size_of::<sys::nvmlGpuFabricInfo_v3_t>() as u32 | 3 << 24;

/// Whether an NVLink leads to a switch. The wrapper answers `Unknown` for every link.
pub(super) fn leads_to_switch(device: &Device, link: u32) -> bool {
    let Ok(remote_type) = &device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType else {
        return false;
    };
    let mut kind = sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_UNKNOWN;
    // SAFETY: `device` keeps the library loaded and its handle valid; NVML writes one enum.
    let status = unsafe { remote_type(device.handle(), link, &mut kind) };
    status == SUCCESS && kind == sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH
}

/// The GPU's memory, by the first version of the call. The wrapper knows only the second.
pub(super) fn memory_bytes(device: &Device) -> Option<u64> {
    let memory_info = device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref().ok()?;
    let mut memory = sys::nvmlMemory_t { total: 0, free: 0, used: 0 };
    // SAFETY: `device` keeps the library loaded and its handle valid; NVML fills one struct.
    let status = unsafe { memory_info(device.handle(), &mut memory) };
    (status == SUCCESS).then_some(memory.total)
}

/// A field that holds an `unsigned int`. `scope` is the link, for a field of one NVLink; the
/// wrapper cannot pass it.
pub(super) fn field(device: &Device, id: u32, scope: u32) -> Option<u32> {
    let field_values = device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    // SAFETY: the struct is plain numbers.
    let mut field: sys::nvmlFieldValue_t = unsafe { std::mem::zeroed() };
    field.fieldId = id;
    field.scopeId = scope;
    // SAFETY: `device` keeps the library loaded and its handle valid; NVML fills one struct.
    let status = unsafe { field_values(device.handle(), 1, &mut field) };
    if status != SUCCESS || field.nvmlReturn != SUCCESS {
        return None;
    }
    // SAFETY: every member of the union is a plain number, and all of it is initialised.
    Some(unsafe { field.value.uiVal })
}

/// The id of a MIG device's GPU instance within its GPU.
pub(super) fn gpu_instance_id(device: &Device) -> Option<u32> {
    let instance_id = device.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref().ok()?;
    let mut id = 0;
    // SAFETY: `device` keeps the library loaded and its handle valid; NVML writes one int.
    let status = unsafe { instance_id(device.handle(), &mut id) };
    (status == SUCCESS).then_some(id)
}

/// The id of a MIG device's compute instance within its GPU instance.
pub(super) fn compute_instance_id(device: &Device) -> Option<u32> {
    let instance_id = device.nvml().lib().nvmlDeviceGetComputeInstanceId.as_ref().ok()?;
    let mut id = 0;
    // SAFETY: `device` keeps the library loaded and its handle valid; NVML writes one int.
    let status = unsafe { instance_id(device.handle(), &mut id) };
    (status == SUCCESS).then_some(id)
}

/// An Xid that the driver has raised.
pub struct XidEvent {
    /// The Xid's number, or 999 if NVML does not know it.
    pub xid: u64,
    /// The index of its GPU. One that has fallen off the bus cannot give it.
    pub gpu: Option<u32>,
    /// The id of the one GPU instance that the Xid concerns, if it does not concern the whole GPU.
    pub gpu_instance: Option<u32>,
}

/// The next Xid of a set of events, without waiting. The wrapper's call drops the GPU instance.
pub fn next_xid(nvml: &Nvml, events: &EventSet) -> Result<Option<XidEvent>, NvmlError> {
    let Ok(wait) = &nvml.lib().nvmlEventSetWait_v2 else { return Err(NvmlError::FunctionNotFound) };
    // SAFETY: the struct is plain numbers and a pointer, which may be null.
    let mut event: sys::nvmlEventData_t = unsafe { std::mem::zeroed() };
    // SAFETY: `events` keeps the library loaded and its handle valid; NVML fills one struct.
    let status = unsafe { wait(events.handle(), &mut event, 0) };
    if status == sys::nvmlReturn_enum_NVML_ERROR_TIMEOUT {
        return Ok(None);
    }
    nvml_try(status)?;
    if event.eventType & u64::from(sys::nvmlEventTypeXidCriticalError) == 0 {
        return Ok(None);
    }
    // SAFETY: NVML has just given this handle.
    let device = unsafe { Device::new(event.device, nvml) };
    Ok(Some(XidEvent {
        xid: event.eventData,
        gpu: device.index().ok(),
        gpu_instance: (event.gpuInstanceId != NO_INSTANCE).then_some(event.gpuInstanceId),
    }))
}

/// Where the driver stands with memory rows that have gone bad.
pub(super) struct RemappedRows {
    pub is_pending: bool,
    pub has_failed: bool,
}

pub(super) fn remapped_rows(device: &Device) -> Option<RemappedRows> {
    let remapped_rows = device.nvml().lib().nvmlDeviceGetRemappedRows.as_ref().ok()?;
    let mut correctable = 0;
    let mut uncorrectable = 0;
    let mut pending = 0;
    let mut failed = 0;
    // SAFETY: `device` keeps the library loaded and its handle valid; NVML writes four ints.
    let status = unsafe {
        let handle = device.handle();
        remapped_rows(handle, &mut correctable, &mut uncorrectable, &mut pending, &mut failed)
    };
    (status == SUCCESS)
        .then_some(RemappedRows { is_pending: pending != 0, has_failed: failed != 0 })
}

/// Whether the GPU has a compute process, by the first version of the call, which every driver
/// has had. The wrapper knows only the second and the third.
pub(super) fn has_compute_process(device: &Device) -> Result<bool, NvmlError> {
    let Ok(processes) = &device.nvml().lib().nvmlDeviceGetComputeRunningProcesses else {
        return Err(NvmlError::FunctionNotFound);
    };
    let mut count = 0;
    // SAFETY: `device` keeps the library loaded and its handle valid. With a count of 0, NVML
    // takes a null list and writes only the count.
    let status = unsafe { processes(device.handle(), &mut count, std::ptr::null_mut()) };
    if status == sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE {
        return Ok(true);
    }
    nvml_try(status)?;
    Ok(false)
}

/// A GPU's registration with the NVLink fabric. What an older driver does not tell is 0, which
/// stands for "not supported".
pub(super) struct FabricInfo {
    pub cluster_uuid: [u8; 16],
    pub clique_id: u32,
    pub state: u32,
    /// The outcome of the registration. It is valid only once the state is `COMPLETED`.
    pub status: sys::nvmlReturn_t,
    pub health_mask: u32,
    pub health_summary: u32,
}

/// Asks for the newest version of the struct that the driver takes.
pub(super) fn fabric_info(device: &Device) -> Option<FabricInfo> {
    versioned_fabric_info(device, FABRIC_INFO_V3)
        .or_else(|| versioned_fabric_info(device, FABRIC_INFO_V2))
        .or_else(|| first_fabric_info(device))
}

fn versioned_fabric_info(device: &Device, version: u32) -> Option<FabricInfo> {
    let fabric_info = device.nvml().lib().nvmlDeviceGetGpuFabricInfoV.as_ref().ok()?;
    // SAFETY: the struct is plain numbers.
    let mut info: sys::nvmlGpuFabricInfo_v3_t = unsafe { std::mem::zeroed() };
    info.version = version;
    // SAFETY: `device` keeps the library loaded and its handle valid. The fields of version 2
    // begin version 3, so the struct is large enough for either.
    let status = unsafe { fabric_info(device.handle(), &mut info) };
    (status == SUCCESS).then_some(FabricInfo {
        cluster_uuid: info.clusterUuid,
        clique_id: info.cliqueId,
        state: info.state.into(),
        status: info.status,
        health_mask: info.healthMask,
        health_summary: info.healthSummary.into(),
    })
}

fn first_fabric_info(device: &Device) -> Option<FabricInfo> {
    let fabric_info = device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    // SAFETY: the struct is plain numbers.
    let mut info: sys::nvmlGpuFabricInfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: `device` keeps the library loaded and its handle valid; NVML fills one struct.
    let status = unsafe { fabric_info(device.handle(), &mut info) };
    (status == SUCCESS).then_some(FabricInfo {
        cluster_uuid: info.clusterUuid,
        clique_id: info.cliqueId,
        state: info.state.into(),
        status: info.status,
        health_mask: 0,
        health_summary: 0,
    })
}

#[cfg(test)]
#[path = "../../../tests/support/header_check.rs"]
mod header_check;

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;
    use crate::driver_fault::recovery;

    macro_rules! size {
        ($name:ident) => {
            (concat!("sizeof(", stringify!($name), ")"), size_of::<sys::$name>() as i64)
        };
    }

    macro_rules! offset {
        ($name:ident, $field:ident) => {
            (
                concat!("offsetof(", stringify!($name), ", ", stringify!($field), ")"),
                offset_of!(sys::$name, $field) as i64,
            )
        };
    }

    macro_rules! number {
        ($($module:ident)::+, $name:ident) => {
            (stringify!($name), i64::from($($module)::+::$name))
        };
    }

    #[test]
    #[ignore = "needs NVIDIA's headers; tests/nccl/run installs them"]
    fn our_layouts_and_numbers_are_those_of_nvml_h() {
        let facts = [
            ("nvmlGpuFabricInfo_v2", FABRIC_INFO_V2.into()),
            ("nvmlGpuFabricInfo_v3", FABRIC_INFO_V3.into()),
            size!(nvmlGpuFabricInfo_t),
            offset!(nvmlGpuFabricInfo_t, state),
            offset!(nvmlGpuFabricInfo_v2_t, healthMask),
            offset!(nvmlGpuFabricInfo_v3_t, clusterUuid),
            offset!(nvmlGpuFabricInfo_v3_t, status),
            offset!(nvmlGpuFabricInfo_v3_t, cliqueId),
            offset!(nvmlGpuFabricInfo_v3_t, state),
            offset!(nvmlGpuFabricInfo_v3_t, healthMask),
            offset!(nvmlGpuFabricInfo_v3_t, healthSummary),
            size!(nvmlFieldValue_t),
            offset!(nvmlFieldValue_t, scopeId),
            offset!(nvmlFieldValue_t, nvmlReturn),
            offset!(nvmlFieldValue_t, value),
            size!(nvmlMemory_t),
            size!(nvmlMemory_v2_t),
            size!(nvmlPciInfo_t),
            offset!(nvmlPciInfo_t, pciDeviceId),
            size!(nvmlEventData_t),
            offset!(nvmlEventData_t, eventData),
            offset!(nvmlEventData_t, gpuInstanceId),
            size!(nvmlDeviceAttributes_t),
            offset!(nvmlDeviceAttributes_t, memorySizeMB),
            size!(nvmlProcessInfo_t),
            offset!(nvmlProcessInfo_t, usedGpuMemory),
            number!(sys::field_id, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION),
            number!(sys::field_id, NVML_FI_DEV_NVLINK_GET_STATE),
            number!(sys::field_id, NVML_FI_DEV_C2C_LINK_COUNT),
            number!(sys, NVML_NVLINK_STATE_SLEEP),
            number!(sys, NVML_GPU_FABRIC_STATE_NOT_STARTED),
            number!(sys, NVML_GPU_FABRIC_STATE_IN_PROGRESS),
            number!(sys, NVML_GPU_FABRIC_STATE_COMPLETED),
            number!(sys, NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY),
            number!(sys, NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY),
            number!(sys, NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_ROUTE_UNHEALTHY),
            number!(sys, NVML_GPU_FABRIC_HEALTH_MASK_ROUTE_UNHEALTHY_TRUE),
            ("NVML_GPU_RECOVERY_ACTION_NONE", recovery::NONE.into()),
            ("NVML_GPU_RECOVERY_ACTION_GPU_RESET", recovery::GPU_RESET.into()),
            ("NVML_GPU_RECOVERY_ACTION_NODE_REBOOT", recovery::NODE_REBOOT.into()),
            ("NVML_GPU_RECOVERY_ACTION_DRAIN_P2P", recovery::DRAIN_P2P.into()),
            ("NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET", recovery::DRAIN_AND_RESET.into()),
            ("NVML_GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN", recovery::RECOVER_IMEX_DOMAIN.into()),
            ("NVML_GPU_RECOVERY_ACTION_BUS_RESET", recovery::BUS_RESET.into()),
            ("NVML_GPU_RECOVERY_ACTION_SYSTEM_REBOOT", recovery::SYSTEM_REBOOT.into()),
        ];
        header_check::assert_header_agrees("nvml.h", &facts);
    }
}
