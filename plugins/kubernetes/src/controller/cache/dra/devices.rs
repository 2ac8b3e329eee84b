//! A node's devices as NVIDIA's driver publishes them, joined with the GPUs of its topology.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use serde_json::Value;
use tightknit_scheduler::GpuSet;
use tightknit_topology::{MAX_GPUS, Topology};

use super::selectors::{DeviceFacts, Selectors};
use crate::controller::cache::gpu_set;
use crate::resource_api::{GPU_DRIVER, ResourceSlice, items, text};

/// How many answers to selectors a node remembers.
const MAX_SELECTIONS: usize = 64;

#[derive(Debug, PartialEq)]
pub struct Slice {
    pub node: String,
    pub pool: String,
    created: Timestamp,
    generation: i64,
    /// How many slices the pool has at this generation.
    slice_count: u64,
    devices: Vec<Arc<Device>>,
}

#[derive(Debug, PartialEq)]
struct Device {
    name: String,
    /// The UUID of the GPU that the device is, or is a part of.
    gpu_uuid: String,
    /// Whether this is a whole GPU, for one claim at a time, that a copy can name.
    is_whole_gpu: bool,
    is_tainted: bool,
    facts: DeviceFacts,
}

impl Slice {
    pub fn from_api(slice: &ResourceSlice) -> Self {
        let pool = &slice.spec["pool"];
        Self {
            node: text(&slice.spec["nodeName"]).into(),
            pool: text(&pool["name"]).into(),
            created: slice.metadata.creation_timestamp.as_ref().map(|it| it.0).unwrap_or_default(),
            generation: pool["generation"].as_i64().unwrap_or(0),
            slice_count: pool["resourceSliceCount"].as_u64().unwrap_or(1),
            devices: items(&slice.spec["devices"]).iter().map(Device::of).map(Arc::new).collect(),
        }
    }
}

impl Device {
    fn of(device: &Value) -> Self {
        let attribute = |name: &str| {
            let attributes = &device["attributes"];
            let qualified = &attributes[format!("{GPU_DRIVER}/{name}")];
            attributes.get(name).unwrap_or(qualified)["string"].as_str()
        };
        let uuid = attribute("parentUUID").or(attribute("uuid")).unwrap_or_default();
        // The UUID becomes part of a selector, and of a comma-separated list.
        let is_plain = uuid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let is_shared = device["allowMultipleAllocations"] == true;
        let is_gpu = attribute("type") == Some("gpu");
        Self {
            name: text(&device["name"]).into(),
            gpu_uuid: uuid.into(),
            is_whole_gpu: is_gpu && is_plain && !uuid.is_empty() && !is_shared,
            is_tainted: items(&device["taints"]).iter().any(|taint| taint["effect"] != "None"),
            facts: DeviceFacts::of(device),
        }
    }
}

/// How a GPU of a topology is found among the devices.
#[derive(Debug, Clone, PartialEq)]
pub enum GpuId {
    Uuid(String),
    /// The device's name, for a simulated GPU that has no UUID.
    Name(String),
}

impl GpuId {
    pub fn all_of(topology: &Topology) -> Vec<Self> {
        let mut ids = Vec::new();
        for (index, gpu) in topology.gpus().enumerate() {
            ids.push(match (&gpu.uuid, gpu.minor) {
                (Some(uuid), _) => Self::Uuid(uuid.clone()),
                (None, Some(minor)) => Self::Name(format!("gpu-{minor}")),
                (None, None) => Self::Name(format!("gpu-{index}")),
            });
        }
        ids
    }

    fn is_of(&self, device: &Device) -> bool {
        match self {
            Self::Uuid(uuid) => uuid.eq_ignore_ascii_case(&device.gpu_uuid),
            Self::Name(name) => *name == device.name,
        }
    }
}

/// What some selectors match on one node.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Selection {
    /// The whole GPUs that match and have no taint.
    pub gpus: GpuSet,
    /// Whether another kind of device matches too, such as a MIG instance.
    pub has_other_devices: bool,
}

#[derive(Debug)]
pub struct NodeDevices {
    /// Whether indices are those of the node's topology. Otherwise its links are unknown.
    pub has_topology: bool,
    pub published_at: Timestamp,
    whole_gpus: BTreeMap<usize, Arc<Device>>,
    other_devices: Vec<Arc<Device>>,
    selections: Mutex<FxHashMap<Arc<Selectors>, Result<Selection, String>>>,
}

impl NodeDevices {
    /// `slices` are all that a pool has. `None` while its newest generation is incomplete.
    pub fn of(slices: &[&Slice], ids: &[GpuId]) -> Option<Self> {
        let newest = slices.iter().max_by_key(|slice| slice.generation)?;
        let current = slices.iter().filter(|slice| slice.generation == newest.generation);
        if (current.clone().count() as u64) < newest.slice_count {
            return None;
        }
        let devices = current.flat_map(|slice| &slice.devices).cloned();
        let (gpus, other_devices): (Vec<_>, Vec<_>) = devices.partition(|it| it.is_whole_gpu);

        let mut whole_gpus = BTreeMap::new();
        for (index, id) in ids.iter().enumerate() {
            if let Some(device) = gpus.iter().find(|device| id.is_of(device)) {
                whole_gpus.insert(index, Arc::clone(device));
            }
        }
        let has_topology = !whole_gpus.is_empty();
        if !has_topology {
            whole_gpus = gpus.into_iter().take(MAX_GPUS).enumerate().collect();
        }
        Some(Self {
            has_topology,
            published_at: newest.created,
            whole_gpus,
            other_devices,
            selections: Mutex::default(),
        })
    }

    /// The whole GPUs that these devices are, or are parts of.
    pub fn gpus_of_devices<'a>(&self, names: impl Iterator<Item = &'a String>) -> GpuSet {
        let devices = self.whole_gpus.values().chain(&self.other_devices);
        let named = names.filter_map(|name| devices.clone().find(|device| device.name == *name));
        let uuids: Vec<&String> = named.map(|device| &device.gpu_uuid).collect();
        self.gpus_where(|device| uuids.contains(&&device.gpu_uuid))
    }

    /// The GPUs that have these UUIDs and no taint.
    pub fn untainted_gpus(&self, uuids: &[String]) -> GpuSet {
        self.gpus_where(|device| !device.is_tainted && uuids.contains(&device.gpu_uuid))
    }

    pub fn uuids(&self, gpus: GpuSet) -> Vec<String> {
        let devices = gpus.iter().filter_map(|index| self.whole_gpus.get(&index));
        devices.map(|device| device.gpu_uuid.clone()).collect()
    }

    /// The GPUs that match; none if the selectors fail on this node, as kube-scheduler's would.
    pub fn matching_gpus(&self, selectors: &Arc<Selectors>) -> GpuSet {
        self.select(selectors).unwrap_or_default().gpus
    }

    pub fn select(&self, selectors: &Arc<Selectors>) -> Result<Selection, String> {
        let mut selections = self.selections.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = selections.get(selectors) {
            return known.clone();
        }
        if selections.len() >= MAX_SELECTIONS {
            selections.clear();
        }
        let selection = self.evaluate(selectors);
        selections.insert(Arc::clone(selectors), selection.clone());
        selection
    }

    fn evaluate(&self, selectors: &Selectors) -> Result<Selection, String> {
        let mut indices = Vec::new();
        for (&index, device) in &self.whole_gpus {
            if !device.is_tainted && selectors.matches(&device.facts)? {
                indices.push(index);
            }
        }
        let mut has_other_devices = false;
        for device in &self.other_devices {
            has_other_devices |= selectors.matches(&device.facts)?;
        }
        Ok(Selection { gpus: gpu_set(&indices), has_other_devices })
    }

    fn gpus_where(&self, is_wanted: impl Fn(&Device) -> bool) -> GpuSet {
        let wanted = self.whole_gpus.iter().filter(|(_, device)| is_wanted(device));
        GpuSet::from_indices(wanted.map(|(&index, _)| index)).unwrap_or_default()
    }
}
