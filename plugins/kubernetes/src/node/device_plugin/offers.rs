//! Which resources the plugin offers the kubelet, and the devices of each. The names and the ids are
//! those of NVIDIA's plugin, so that pods need no change when ours replaces it.

use std::collections::{BTreeMap, BTreeSet};

use tightknit_topology::{MigInstance, Topology, Withheld};

use crate::error::Error;
use crate::node::devices::Devices;

/// Comes between a device's id and the number of its replica.
const REPLICA_SEPARATOR: &str = "::";

/// How the instances of GPUs in MIG mode are offered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MigStrategy {
    /// Not at all.
    #[default]
    None,
    /// In place of whole GPUs, under their name. A node's instances must be alike.
    Single,
    /// Under a name for each profile, such as `nvidia.com/mig-1g.10gb`.
    Mixed,
}

/// How pods get parts of GPUs.
#[derive(Debug, Clone, Default)]
pub struct Sharing {
    /// How MIG instances are offered.
    pub mig_strategy: MigStrategy,
    /// The resources that are time-sliced, each with how often a device of it is offered.
    pub replicas: BTreeMap<String, usize>,
    /// Whether the name of a time-sliced resource ends in `.shared`.
    pub renames_shared: bool,
    /// Whether a container that asks for several replicas fails.
    pub refuses_several_replicas: bool,
    /// Whether a replica goes to the emptiest device, and not to the fullest.
    pub spreads_replicas: bool,
}

/// What a container can be given: a whole GPU, or one of a GPU's MIG instances.
#[derive(Debug, Clone)]
pub(super) struct OfferedDevice {
    /// Its id, without the number of a replica.
    pub id: String,
    /// The index of the GPU, or of the instance's GPU.
    pub gpu: usize,
    pub instance: Option<MigInstance>,
    pub is_healthy: bool,
}

/// The devices of one resource.
#[derive(Debug)]
pub(super) struct Offer {
    pub devices: Vec<OfferedDevice>,
    /// How often each device is offered, if the resource is time-sliced.
    pub replicas: Option<usize>,
}

/// One resource of the plugin.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Resource {
    /// Its name in the settings, which is never that with `.shared`.
    pub plain_name: String,
    /// The profile of its instances, as its name has it; `None` for the resource of GPUs.
    profile: Option<String>,
}

impl Resource {
    /// The resource under which pods ask for GPUs, such as `nvidia.com/gpu`.
    pub fn of_gpus(name: &str) -> Self {
        Self { plain_name: name.into(), profile: None }
    }

    fn of_profile(gpu_resource: &str, instance: &MigInstance) -> Self {
        let profile = profile_in_name(instance);
        Self {
            plain_name: format!("{}{profile}", mig_prefix(gpu_resource)),
            profile: Some(profile),
        }
    }
}

/// What the names of all profiles' resources start with, such as `nvidia.com/mig-`.
fn mig_prefix(gpu_resource: &str) -> String {
    let domain = gpu_resource.split('/').next().unwrap_or_default();
    format!("{domain}/mig-")
}

/// Kubernetes allows no `+` in a name.
fn profile_in_name(instance: &MigInstance) -> String {
    instance.profile.replace('+', ".")
}

impl Sharing {
    /// Refuses to time-slice a resource that no node could have, which is likely a typing error.
    pub(super) fn check(&self, gpu_resource: &str) -> Result<(), Error> {
        let prefix = mig_prefix(gpu_resource);
        let is_mixed = self.mig_strategy == MigStrategy::Mixed;
        let is_served =
            |name: &str| name == gpu_resource || (is_mixed && name.starts_with(&prefix));
        let Some(name) = self.replicas.keys().find(|name| !is_served(name)) else { return Ok(()) };
        Err(Error::Settings(format!(
            "--time-slicing names {name}, which this plugin does not serve; name {gpu_resource}, \
             or with --mig-strategy mixed one such as {prefix}1g.10gb"
        )))
    }

    /// The resources of a node. That of GPUs is among them even if it has no device.
    pub(super) fn resources(
        &self,
        gpu_resource: &str,
        topology: &Topology,
    ) -> Result<BTreeSet<Resource>, Error> {
        let mut resources = BTreeSet::from([Resource::of_gpus(gpu_resource)]);
        match self.mig_strategy {
            MigStrategy::None => {}
            MigStrategy::Single => check_alike(topology)?,
            MigStrategy::Mixed => {
                let instances = topology.mig_instances();
                resources.extend(instances.map(|each| Resource::of_profile(gpu_resource, each)));
            }
        }
        Ok(resources)
    }

    /// The name under which pods ask for a resource.
    pub(super) fn name_of(&self, resource: &Resource) -> String {
        let is_renamed = self.renames_shared && self.replicas.contains_key(&resource.plain_name);
        if is_renamed {
            format!("{}.shared", resource.plain_name)
        } else {
            resource.plain_name.clone()
        }
    }

    /// What a resource has at present.
    pub(super) fn offer(&self, resource: &Resource, devices: &Devices) -> Offer {
        let healthy = devices.healthy();
        let mut offered = Vec::new();
        for (index, gpu) in devices.topology.gpus().enumerate() {
            if resource.profile.is_none() && gpu.withheld != Some(Withheld::Mig) {
                let id = devices.id_of(index);
                let is_healthy = healthy.contains(index);
                offered.push(OfferedDevice { id, gpu: index, instance: None, is_healthy });
            }
            for instance in gpu.mig_instances.iter().filter(|each| self.is_of(resource, each)) {
                offered.push(OfferedDevice {
                    id: instance.uuid.clone(),
                    gpu: index,
                    instance: Some(instance.clone()),
                    is_healthy: devices.is_instance_healthy(index, &instance.uuid),
                });
            }
        }
        Offer { devices: offered, replicas: self.replicas.get(&resource.plain_name).copied() }
    }

    fn is_of(&self, resource: &Resource, instance: &MigInstance) -> bool {
        match &resource.profile {
            Some(profile) => *profile == profile_in_name(instance),
            None => self.mig_strategy == MigStrategy::Single,
        }
    }
}

/// Under one name, a pod could not know whether it gets a whole GPU, or how large an instance.
fn check_alike(topology: &Topology) -> Result<(), Error> {
    let mut kinds = BTreeSet::from_iter(topology.mig_instances().map(|each| each.profile.as_str()));
    if topology.gpus().any(|gpu| gpu.withheld.is_none()) {
        kinds.insert("whole GPUs");
    }
    if kinds.len() <= 1 {
        return Ok(());
    }
    Err(Error::Settings(format!(
        "the MIG strategy `single` needs a node whose devices are alike, and this one has {}; \
         split all its GPUs in one way, or use `mixed`",
        Vec::from_iter(kinds).join(" and ")
    )))
}

impl Offer {
    /// The ids under which the kubelet knows a device: its own, or one for each replica.
    pub fn ids_of(&self, device: &OfferedDevice) -> Vec<String> {
        let Some(replicas) = self.replicas else { return vec![device.id.clone()] };
        (0..replicas).map(|number| format!("{}{REPLICA_SEPARATOR}{number}", device.id)).collect()
    }

    /// The position in `devices` of the one that has this id, or this replica.
    pub fn position_of(&self, id: &str) -> Option<usize> {
        let id = id.split_once(REPLICA_SEPARATOR).map_or(id, |(device, _)| device);
        self.devices.iter().position(|device| device.id == id)
    }

    /// The devices that have these ids, each once and in order; or else the first unknown id.
    pub fn devices_with<'a>(&self, ids: &'a [String]) -> Result<Vec<&OfferedDevice>, &'a String> {
        let mut positions = BTreeSet::new();
        for id in ids {
            positions.insert(self.position_of(id).ok_or(id)?);
        }
        Ok(positions.into_iter().map(|position| &self.devices[position]).collect())
    }

    /// Whether each id stands for a GPU that its container has to itself.
    pub fn is_of_whole_gpus(&self) -> bool {
        self.replicas.is_none() && self.devices.iter().all(|device| device.instance.is_none())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub const GPU: &str = "nvidia.com/gpu";

    /// A whole GPU if `has_whole_gpu`, and then a GPU with each list of profiles.
    pub fn node(has_whole_gpu: bool, profiles: &[&[&str]]) -> Devices {
        let mut gpus = Vec::from_iter(has_whole_gpu.then(|| serde_json::json!({"uuid": "GPU-w"})));
        for (gpu, profiles) in profiles.iter().enumerate() {
            let instances = profiles.iter().enumerate().map(|(number, profile)| {
                MigInstance::new(*profile, format!("MIG-{gpu}{number}"), 1000)
            });
            gpus.push(serde_json::json!({"mig_instances": Vec::from_iter(instances)}));
        }
        let row = |a| Vec::from_iter((0..gpus.len()).map(|b| if a == b { "X" } else { "SYS" }));
        let links = Vec::from_iter((0..gpus.len()).map(row));
        let document = serde_json::json!({"gpus": gpus, "links": links}).to_string();
        Devices::new(tightknit_topology::parse(document.as_bytes()).unwrap().topology, Vec::new())
    }

    fn listed(sharing: &Sharing, devices: &Devices) -> Vec<String> {
        let mut lines = Vec::new();
        for resource in sharing.resources(GPU, &devices.topology).unwrap() {
            let offer = sharing.offer(&resource, devices);
            let healthy = offer.devices.iter().filter(|device| device.is_healthy);
            let ids = Vec::from_iter(healthy.flat_map(|device| offer.ids_of(device)));
            lines.push(format!("{}: {}", sharing.name_of(&resource), ids.join(" ")));
        }
        lines
    }

    #[test]
    fn resources_and_ids_have_nvidias_names() {
        let mut devices = node(true, &[&["3g.40gb", "1g.10gb+me", "3g.40gb"]]);
        let mut sharing = Sharing::default();
        assert_eq!(listed(&sharing, &devices), ["nvidia.com/gpu: GPU-w"]);

        sharing.mig_strategy = MigStrategy::Mixed;
        sharing.replicas.insert("nvidia.com/mig-1g.10gb.me".into(), 2);
        sharing.renames_shared = true;
        devices.mig_faults.insert("MIG-00".into(), "Xid 94".into());
        let expected = [
            "nvidia.com/gpu: GPU-w",
            "nvidia.com/mig-1g.10gb.me.shared: MIG-01::0 MIG-01::1",
            "nvidia.com/mig-3g.40gb: MIG-02",
        ];
        assert_eq!(listed(&sharing, &devices), expected);
    }

    #[test]
    fn single_takes_only_a_node_whose_devices_are_alike() {
        let sharing = Sharing { mig_strategy: MigStrategy::Single, ..Sharing::default() };
        let alike = node(false, &[&["3g.40gb"], &["3g.40gb"]]);
        assert_eq!(listed(&sharing, &alike), ["nvidia.com/gpu: MIG-00 MIG-10"]);
        assert_eq!(listed(&sharing, &node(true, &[])), ["nvidia.com/gpu: GPU-w"]);
        for unlike in [node(true, &[&["3g.40gb"]]), node(false, &[&["3g.40gb", "1g.10gb"]])] {
            assert!(sharing.resources(GPU, &unlike.topology).is_err());
        }
    }

    #[test]
    fn only_a_resource_that_is_served_can_be_time_sliced() {
        let is_taken = |mig_strategy, name: &str| {
            let replicas = [(name.to_string(), 2)].into();
            Sharing { mig_strategy, replicas, ..Sharing::default() }.check(GPU).is_ok()
        };
        assert!(is_taken(MigStrategy::None, GPU));
        assert!(is_taken(MigStrategy::Mixed, "nvidia.com/mig-1g.10gb"));
        assert!(!is_taken(MigStrategy::Single, "nvidia.com/mig-1g.10gb"));
        assert!(!is_taken(MigStrategy::Mixed, "nvidia.com/gpus"));
    }
}
