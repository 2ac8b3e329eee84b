//! The MIG instances of one GPU.
//!
//! NVIDIA splits a GPU into *GPU instances*, which have memory of their own, and each of those into
//! *compute instances*, mostly one. What a process can use, and what we call an instance, is a
//! compute instance. NVML calls it a MIG device.

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::capabilities::MinorTable;
use super::raw;
use crate::device::MigInstance;

/// An instance that exists at present.
pub struct MigDevice<'a> {
    /// Its handle, which takes many of the calls that a GPU's does.
    pub device: Device<'a>,
    /// Its identity.
    pub uuid: String,
}

impl MigDevice<'_> {
    /// The id of its GPU instance, as an Xid's event names it.
    pub fn gpu_instance(&self) -> Option<u32> {
        raw::gpu_instance_id(&self.device)
    }
}

/// The instances of a GPU in MIG mode.
pub fn mig_devices<'a>(gpu: &Device<'a>) -> Result<Vec<MigDevice<'a>>, NvmlError> {
    let mut found = Vec::new();
    // The count is that of the places for instances, any of which may be empty.
    for index in 0..gpu.mig_device_count()? {
        match gpu.mig_device_by_index(index) {
            Ok(device) => found.push(MigDevice { uuid: device.uuid()?, device }),
            Err(NvmlError::NotFound) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}

/// Describes the instances of a GPU in MIG mode. The error says why that cannot be done.
pub(super) fn read_instances(
    gpu: &Device,
    gpu_minor: Option<u32>,
) -> Result<Vec<MigInstance>, String> {
    let minors = MinorTable::read();
    let mut instances = Vec::new();
    for found in mig_devices(gpu).map_err(|error| error.to_string())? {
        let mut instance = describe(&found)?;
        if let Some((gpu_minor, gpu_instance)) = gpu_minor.zip(found.gpu_instance()) {
            instance.gpu_instance_minor = minors.of_gpu_instance(gpu_minor, gpu_instance);
            instance.compute_instance_minor = raw::compute_instance_id(&found.device)
                .and_then(|id| minors.of_compute_instance(gpu_minor, gpu_instance, id));
        }
        instances.push(instance);
    }
    Ok(instances)
}

fn describe(found: &MigDevice) -> Result<MigInstance, String> {
    let name = found.device.name().map_err(|error| error.to_string())?;
    let profile = profile_in(&name).ok_or_else(|| format!("the name {name:?} has no profile"))?;
    let attributes = found.device.attributes().map_err(|error| error.to_string())?;
    let memory_mib = u32::try_from(attributes.memory_size_mb).ok().filter(|&mib| mib > 0);
    let memory_mib = memory_mib.ok_or_else(|| format!("{} has no known memory", found.uuid))?;
    Ok(MigInstance::new(profile, &found.uuid, memory_mib))
}

/// Reads a name such as `NVIDIA H100 80GB HBM3 MIG 1g.10gb`. The calls that give a profile outright
/// need privileges, which this does not.
fn profile_in(name: &str) -> Option<String> {
    let (_, profile) = name.rsplit_once("MIG ")?;
    let profile = profile.trim().to_ascii_lowercase();
    MigInstance::check_profile(&profile).is_ok().then_some(profile)
}
