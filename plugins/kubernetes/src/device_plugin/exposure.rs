//! What a container is given so that NVIDIA's container toolkit shows it its GPUs.

use std::path::Path;

use tightknit_client::env;
use tightknit_scheduler::GpuSet;

use crate::devices::Devices;
use crate::kubelet::messages::{CdiDevice, ContainerSetup, DeviceNode};

const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];
const IMEX_VARIABLE: &str = "NVIDIA_IMEX_CHANNELS";
const IMEX_CDI_CLASS: &str = "imex-channel";
const IMEX_FOLDER: &str = "/dev/nvidia-caps-imex-channels";

/// How GPUs get into a container.
#[derive(Debug, Clone, Default)]
pub struct Exposure {
    /// Names CDI devices of this kind, such as `nvidia.com/gpu`, in place of `NVIDIA_VISIBLE_DEVICES`.
    pub cdi_kind: Option<String>,
    /// Also passes the device nodes, which the kubelet's static CPU manager would otherwise take away.
    pub device_nodes: bool,
    /// The IMEX channels that every container with GPUs gets. NVLink between nodes needs one.
    pub imex_channels: Vec<u16>,
}

impl Exposure {
    pub(super) fn setup(&self, devices: &Devices, gpus: GpuSet) -> ContainerSetup {
        let (mut setup, is_simulated) =
            (ContainerSetup::default(), devices.topology.is_simulated());
        let facts = || gpus.iter().filter_map(|index| Some((index, devices.topology.gpu(index)?)));
        let names = Vec::from_iter(
            facts().map(|(index, gpu)| gpu.uuid.clone().unwrap_or(index.to_string())),
        );
        // CUDA's images set the variable to `all`, so it is never left out.
        let visible =
            if is_simulated || self.cdi_kind.is_some() { "void".into() } else { names.join(",") };
        setup.envs.extend([
            (env::GPUS.into(), gpus.to_string()),
            ("NVIDIA_VISIBLE_DEVICES".into(), visible),
            // So that CUDA numbers them in the order of the list above.
            ("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into()),
        ]);
        setup.envs.extend(is_simulated.then(|| (env::SIMULATED.into(), "1".into())));
        if let Some(kind) = &self.cdi_kind {
            setup.cdi_devices =
                names.iter().map(|name| CdiDevice { name: format!("{kind}={name}") }).collect();
        }
        if self.device_nodes && !is_simulated {
            let own = facts().filter_map(|(_, gpu)| Some(format!("/dev/nvidia{}", gpu.minor?)));
            let control = CONTROL_NODES.into_iter().filter(|path| Path::new(path).exists());
            setup.devices = own.chain(control.map(String::from)).map(device_node).collect();
        }
        if !is_simulated {
            self.add_imex_channels(&mut setup);
        }
        setup
    }

    /// Passes the channels in the same ways as the GPUs.
    fn add_imex_channels(&self, setup: &mut ContainerSetup) {
        if self.imex_channels.is_empty() {
            return;
        }
        if let Some(kind) = &self.cdi_kind {
            let vendor = kind.split('/').next().unwrap_or_default();
            for channel in &self.imex_channels {
                let name = format!("{vendor}/{IMEX_CDI_CLASS}={channel}");
                setup.cdi_devices.push(CdiDevice { name });
            }
        } else {
            let channels: Vec<String> = self.imex_channels.iter().map(u16::to_string).collect();
            setup.envs.insert(IMEX_VARIABLE.into(), channels.join(","));
        }
        if self.device_nodes {
            for channel in &self.imex_channels {
                setup.devices.push(device_node(format!("{IMEX_FOLDER}/channel{channel}")));
            }
        }
    }
}

fn device_node(path: String) -> DeviceNode {
    DeviceNode { container_path: path.clone(), host_path: path, permissions: "rw".into() }
}

#[cfg(test)]
mod tests {
    use tightknit_topology::Topology;

    use super::*;

    fn setup(exposure: Exposure, topology: &Topology) -> ContainerSetup {
        exposure.setup(&Devices::new(topology, None), GpuSet::first(2))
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
