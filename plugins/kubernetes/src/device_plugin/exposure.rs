//! What a container is given so that NVIDIA's container toolkit shows it its GPUs.

use std::path::Path;

use tightknit_client::env;
use tightknit_scheduler::GpuSet;

use crate::devices::Devices;
use crate::kubelet::messages::{CdiDevice, ContainerSetup, DeviceNode};

const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

/// How GPUs get into a container.
#[derive(Debug, Clone, Default)]
pub struct Exposure {
    /// Names CDI devices of this kind, such as `nvidia.com/gpu`, in place of `NVIDIA_VISIBLE_DEVICES`.
    pub cdi_kind: Option<String>,
    /// Also passes the device nodes, which the kubelet's static CPU manager would otherwise take away.
    pub device_nodes: bool,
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
            let node = |path: String| DeviceNode {
                container_path: path.clone(),
                host_path: path,
                permissions: "rw".into(),
            };
            setup.devices = own.chain(control.map(String::from)).map(node).collect();
        }
        setup
    }
}

#[cfg(test)]
mod tests {
    use tightknit_topology::Topology;

    use super::*;

    fn setup(exposure: Exposure, topology: &Topology) -> ContainerSetup {
        exposure.setup(&Devices::new(topology, None), GpuSet::first(2))
    }

    #[test]
    fn real_gpus_go_by_uuid_and_minor_number() {
        let document = r#"{"gpus": [{"uuid": "GPU-a", "minor": 3}, {"uuid": "GPU-b", "minor": 2}],
                           "links": [["X", "NV2"], ["NV2", "X"]]}"#;
        let topology = tightknit_topology::parse(document.as_bytes()).unwrap().topology;
        let plain = setup(Exposure { cdi_kind: None, device_nodes: true }, &topology);
        assert_eq!(
            (&*plain.envs["NVIDIA_VISIBLE_DEVICES"], &*plain.envs[env::GPUS]),
            ("GPU-a,GPU-b", "0,1")
        );
        assert_eq!(
            [&plain.devices[0].host_path, &plain.devices[1].host_path],
            ["/dev/nvidia3", "/dev/nvidia2"]
        );
        let cdi = setup(
            Exposure { cdi_kind: Some("nvidia.com/gpu".into()), device_nodes: false },
            &topology,
        );
        assert_eq!(
            (&*cdi.envs["NVIDIA_VISIBLE_DEVICES"], &*cdi.cdi_devices[1].name),
            ("void", "nvidia.com/gpu=GPU-b")
        );
    }

    #[test]
    fn simulated_gpus_expose_no_real_one() {
        let setup =
            setup(Exposure { cdi_kind: None, device_nodes: true }, &Topology::simulated_mesh());
        assert_eq!(
            (&*setup.envs["NVIDIA_VISIBLE_DEVICES"], &*setup.envs[env::SIMULATED]),
            ("void", "1")
        );
        assert!(setup.devices.is_empty());
    }
}
