//! What a container is given so that NVIDIA's container toolkit shows it its GPUs.

use std::collections::BTreeSet;
use std::path::Path;

use tightknit_client::env;
use tightknit_topology::{MigInstance, Topology};

use super::offers::OfferedDevice;
use crate::node::kubelet::messages::{CdiDevice, ContainerAllocateResponse, DeviceSpec};

/// The driver's device nodes that belong to no single GPU.
const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];
const IMEX_VARIABLE: &str = "NVIDIA_IMEX_CHANNELS";
const IMEX_CDI_CLASS: &str = "imex-channel";
const IMEX_FOLDER: &str = "/dev/nvidia-caps-imex-channels";

/// How GPUs get into a container.
#[derive(Debug, Clone, Default)]
pub struct Exposure {
    /// A CDI kind, such as `nvidia.com/gpu`, to use in place of `NVIDIA_VISIBLE_DEVICES`.
    pub cdi_kind: Option<String>,
    /// Whether to pass the device nodes too, which the static CPU manager would otherwise revoke.
    pub device_nodes: bool,
    /// The host's folder whose `dev` has those nodes. If empty, it is the host's root.
    pub dev_root: String,
    /// The IMEX channels that every container with GPUs gets. NVLink between nodes needs one.
    pub imex_channels: Vec<u16>,
}

impl Exposure {
    /// The variables and devices for a container with these GPUs or MIG instances.
    pub(super) fn response(
        &self,
        topology: &Topology,
        devices: &[&OfferedDevice],
    ) -> ContainerAllocateResponse {
        let mut response = ContainerAllocateResponse::default();
        let names = Vec::from_iter(devices.iter().map(|device| toolkit_name(topology, device)));
        let gpus = Vec::from_iter(devices.iter().map(|device| device.gpu.to_string()));

        // CUDA's images set this variable to `all`, so it is never left out.
        let visible = if topology.is_simulated() || self.cdi_kind.is_some() {
            "void".into()
        } else {
            names.join(",")
        };
        response.envs.insert("NVIDIA_VISIBLE_DEVICES".into(), visible);
        response.envs.insert(env::GPUS.into(), gpus.join(","));
        // With this order, CUDA numbers the GPUs as the two lists above do.
        response.envs.insert("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into());

        if let Some(kind) = &self.cdi_kind {
            for name in &names {
                response.cdi_devices.push(CdiDevice { name: format!("{kind}={name}") });
            }
        }
        if topology.is_simulated() {
            response.envs.insert(env::SIMULATED.into(), "1".into());
            return response;
        }
        if self.device_nodes {
            response.devices = device_nodes(topology, devices);
        }
        self.add_imex_channels(&mut response);
        for device in &mut response.devices {
            device.host_path.insert_str(0, self.dev_root.trim_end_matches('/'));
        }
        response
    }

    /// Passes the channels in the same ways as the GPUs.
    fn add_imex_channels(&self, response: &mut ContainerAllocateResponse) {
        if self.imex_channels.is_empty() {
            return;
        }
        if let Some(kind) = &self.cdi_kind {
            let vendor = kind.split('/').next().unwrap_or_default();
            for channel in &self.imex_channels {
                let name = format!("{vendor}/{IMEX_CDI_CLASS}={channel}");
                response.cdi_devices.push(CdiDevice { name });
            }
        } else {
            let channels: Vec<String> = self.imex_channels.iter().map(u16::to_string).collect();
            response.envs.insert(IMEX_VARIABLE.into(), channels.join(","));
        }
        if self.device_nodes {
            for channel in &self.imex_channels {
                response.devices.push(device_spec(format!("{IMEX_FOLDER}/channel{channel}")));
            }
        }
    }
}

/// The name by which the toolkit knows a device: the UUID, or else the index.
fn toolkit_name(topology: &Topology, device: &OfferedDevice) -> String {
    if let Some(instance) = &device.instance {
        return instance.uuid.clone();
    }
    let uuid = topology.gpu(device.gpu).and_then(|gpu| gpu.uuid.clone());
    uuid.unwrap_or_else(|| device.gpu.to_string())
}

/// The devices' own nodes, and then the control nodes that exist.
fn device_nodes(topology: &Topology, devices: &[&OfferedDevice]) -> Vec<DeviceSpec> {
    let mut paths = Vec::new();
    for device in devices {
        let of_gpu = topology.gpu(device.gpu).and_then(|gpu| gpu.minor);
        paths.extend(of_gpu.map(|minor| format!("/dev/nvidia{minor}")));
        let of_instance = device.instance.iter().flat_map(MigInstance::capability_minors);
        paths.extend(of_instance.map(|minor| format!("/dev/nvidia-caps/nvidia-cap{minor}")));
    }
    // Instances of one GPU have nodes in common.
    let mut seen = BTreeSet::new();
    paths.retain(|path| seen.insert(path.clone()));
    let mut specs = Vec::from_iter(paths.into_iter().map(device_spec));
    for path in CONTROL_NODES {
        if Path::new(path).exists() {
            specs.push(device_spec(path.into()));
        }
    }
    specs
}

fn device_spec(path: String) -> DeviceSpec {
    DeviceSpec { container_path: path.clone(), host_path: path, permissions: "rw".into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup(exposure: Exposure, topology: &Topology) -> ContainerAllocateResponse {
        exposure.response(topology, &[&device(0, None), &device(1, None)])
    }

    fn device(gpu: usize, instance: Option<MigInstance>) -> OfferedDevice {
        OfferedDevice { id: String::new(), gpu, instance, is_healthy: true }
    }

    #[test]
    fn an_instance_goes_by_its_uuid_and_brings_its_capabilities() {
        let mut instance = MigInstance::new("1g.10gb", "MIG-a", 9984);
        instance.gpu_instance_minor = Some(12);
        instance.compute_instance_minor = Some(13);
        let other = MigInstance::new("1g.10gb", "MIG-b", 9984);
        let devices = [&device(1, Some(instance)), &device(1, Some(other))];
        let exposure = Exposure { device_nodes: true, ..Exposure::default() };
        let response = exposure.response(&real_pair(), &devices);
        assert_eq!(response.envs["NVIDIA_VISIBLE_DEVICES"], "MIG-a,MIG-b");
        let mut paths = Vec::from_iter(response.devices.iter().map(|node| &*node.host_path));
        paths.retain(|path| !CONTROL_NODES.contains(path));
        assert_eq!(
            paths,
            ["/dev/nvidia2", "/dev/nvidia-caps/nvidia-cap12", "/dev/nvidia-caps/nvidia-cap13"]
        );
    }

    fn real_pair() -> Topology {
        let document = r#"{"gpus": [{"uuid": "GPU-a", "minor": 3}, {"uuid": "GPU-b", "minor": 2}],
                           "links": [["X", "NV2"], ["NV2", "X"]]}"#;
        tightknit_topology::parse(document.as_bytes()).unwrap().topology
    }

    /// Every variable, CDI name and device node that mentions IMEX.
    fn imex_entries(exposure: Exposure, topology: &Topology) -> Vec<String> {
        let setup = setup(exposure, topology);
        let mut entries = Vec::new();
        entries.extend(setup.envs.iter().map(|(name, value)| format!("{name}={value}")));
        entries.extend(setup.cdi_devices.into_iter().map(|device| device.name));
        entries.extend(setup.devices.into_iter().map(|device| device.host_path));
        entries.retain(|entry| entry.to_lowercase().contains("imex"));
        entries
    }

    #[test]
    fn imex_channels_are_passed_in_the_same_way_as_the_gpus() {
        let by_variable = Exposure { imex_channels: vec![0, 7], ..Exposure::default() };
        let by_cdi = Exposure { cdi_kind: Some("example.org/gpu".into()), ..by_variable.clone() };
        let with_nodes = Exposure { device_nodes: true, ..by_variable.clone() };
        assert_eq!(imex_entries(by_variable, &real_pair()), ["NVIDIA_IMEX_CHANNELS=0,7"]);
        assert_eq!(
            imex_entries(by_cdi, &real_pair()),
            ["example.org/imex-channel=0", "example.org/imex-channel=7"]
        );
        assert_eq!(
            imex_entries(with_nodes, &real_pair()),
            [
                "NVIDIA_IMEX_CHANNELS=0,7",
                "/dev/nvidia-caps-imex-channels/channel0",
                "/dev/nvidia-caps-imex-channels/channel7"
            ]
        );
    }

    #[test]
    fn no_imex_channel_is_passed_by_default_or_with_simulated_gpus() {
        let by_default = Exposure { device_nodes: true, ..Exposure::default() };
        let with_channel = Exposure { imex_channels: vec![0], ..by_default.clone() };
        assert!(imex_entries(by_default, &real_pair()).is_empty());
        assert!(imex_entries(with_channel, &Topology::simulated_mesh()).is_empty());
    }

    #[test]
    fn real_gpus_go_by_uuid_and_minor_number() {
        let topology = real_pair();
        let plain = setup(Exposure { device_nodes: true, ..Exposure::default() }, &topology);
        assert_eq!(
            (&*plain.envs["NVIDIA_VISIBLE_DEVICES"], &*plain.envs[env::GPUS]),
            ("GPU-a,GPU-b", "0,1")
        );
        assert_eq!(
            [&plain.devices[0].host_path, &plain.devices[1].host_path],
            ["/dev/nvidia3", "/dev/nvidia2"]
        );
        let cdi = setup(
            Exposure { cdi_kind: Some("nvidia.com/gpu".into()), ..Exposure::default() },
            &topology,
        );
        assert_eq!(
            (&*cdi.envs["NVIDIA_VISIBLE_DEVICES"], &*cdi.cdi_devices[1].name),
            ("void", "nvidia.com/gpu=GPU-b")
        );
    }

    #[test]
    fn device_nodes_come_from_the_root_of_a_driver_container() {
        for (root, expected) in [("/driver/", "/driver/dev/nvidia3"), ("/", "/dev/nvidia3")] {
            let dev_root = root.into();
            let exposure = Exposure { device_nodes: true, dev_root, ..Exposure::default() };
            let device = &setup(exposure, &real_pair()).devices[0];
            assert_eq!((&*device.host_path, &*device.container_path), (expected, "/dev/nvidia3"));
        }
    }

    #[test]
    fn simulated_gpus_expose_no_real_one() {
        let setup = setup(
            Exposure { device_nodes: true, ..Exposure::default() },
            &Topology::simulated_mesh(),
        );
        assert_eq!(
            (&*setup.envs["NVIDIA_VISIBLE_DEVICES"], &*setup.envs[env::SIMULATED]),
            ("void", "1")
        );
        assert!(setup.devices.is_empty());
    }
}
