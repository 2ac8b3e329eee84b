//! Reads the GPUs through `nvidia-smi`, as Hadoop's plugin does, where NVML does not load.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use tightknit_topology::shared::excerpt;
use tightknit_topology::{MAX_INPUT_BYTES, Topology};
use wait_timeout::ChildExt;

use crate::device::{Address, Device};

const PATH_VARIABLE: &str = "NVIDIA_SMI_PATH";
const USUAL_PATHS: [&str; 3] =
    ["/usr/bin/nvidia-smi", "/bin/nvidia-smi", "/usr/local/nvidia/bin/nvidia-smi"];
const DEADLINE: Duration = Duration::from_secs(10);
/// A process that is stuck in the driver outlives its kill.
const KILL_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Smi(PathBuf);

impl Smi {
    pub fn find() -> Result<Self, String> {
        let named = std::env::var_os(PATH_VARIABLE).map(PathBuf::from);
        let mut paths = named.into_iter().chain(USUAL_PATHS.map(PathBuf::from));
        let path = paths.find(|path| path.is_file());
        path.map(|path| Self(Path::new(".").join(path)))
            .ok_or_else(|| format!("there is no nvidia-smi; set {PATH_VARIABLE} to its path"))
    }

    pub fn topology(&self) -> Result<Topology, String> {
        let matrix = self.run(&["topo", "-m"])?;
        let reading = tightknit_topology::parse(matrix.as_bytes()).map_err(|error| {
            format!("`{} topo -m` prints `{}`: {error}", self.0.display(), excerpt(matrix.trim()))
        })?;
        reading.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(reading.topology)
    }

    pub fn roll_call(&self) -> Result<RollCall, String> {
        Ok(RollCall::read(&self.run(&["--query-gpu=index,pci.bus_id", "--format=csv,noheader"])?))
    }

    /// The exit code says little: with one GPU lost it is not 0, and the output still names the rest.
    fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let failure = |cause: &dyn ToString| {
            format!("`{} {}` {}", self.0.display(), arguments.join(" "), cause.to_string())
        };
        let mut child = (Command::new(&self.0).args(arguments))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| failure(&format!("does not start: {error}")))?;
        let (start, pipe, (sender, receiver)) =
            (Instant::now(), child.stdout.take(), mpsc::channel());
        let read = move || {
            let mut output = Vec::new();
            // One byte over the limit has the parser refuse it.
            let _ = pipe.map(|pipe| pipe.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut output));
            sender.send(String::from_utf8_lossy(&output).into_owned())
        };
        let output = (thread::Builder::new().name("nvidia-smi".into()).spawn(read).ok())
            .and_then(|_| receiver.recv_timeout(DEADLINE).ok());
        if !matches!(child.wait_timeout(DEADLINE.saturating_sub(start.elapsed())), Ok(Some(_))) {
            let _ = child.kill().and_then(|()| child.wait_timeout(KILL_TIME));
        }
        output.ok_or_else(|| failure(&format!("gave no answer within {} s", DEADLINE.as_secs())))
    }
}

/// The GPUs that answered, and what was said besides.
pub(crate) struct RollCall {
    present: Vec<Device>,
    remarks: String,
}

impl RollCall {
    fn read(output: &str) -> Self {
        let mut call = Self { present: Vec::new(), remarks: String::new() };
        for line in output.lines() {
            match line.split_once(',').and_then(|(index, address)| Device::read(index, address)) {
                Some(device) => call.present.push(device),
                None => call.remarks += &(line.to_lowercase() + "\n"),
            }
        }
        call
    }

    pub fn address_of(&self, index: usize) -> Option<Address> {
        self.present.iter().find(|device| device.id == index).map(|device| device.address)
    }

    /// Which of the GPUs at these addresses have failed, if the output says anything about them.
    /// Older drivers name the lost GPU and list no other.
    pub fn faults(&self, addresses: &[Option<Address>]) -> Option<BTreeMap<usize, String>> {
        let is_lost = |address: &Option<Address>| match self.present.as_slice() {
            [] => address.is_some_and(|address| self.remarks.contains(&address.to_string())),
            present => !present.iter().any(|device| Some(device.address) == *address),
        };
        let lost = addresses.iter().enumerate().filter(|(_, address)| is_lost(address));
        let faults =
            BTreeMap::from_iter(lost.map(|(gpu, _)| (gpu, "nvidia-smi cannot reach it".into())));
        (!self.present.is_empty() || !faults.is_empty()).then_some(faults)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lost(output: &str, count: usize) -> Option<Vec<usize>> {
        let address = |gpu| Address::read(&format!("0000:{:02x}:00.0", 0x3a + gpu));
        let faults = RollCall::read(output).faults(&Vec::from_iter((0..count).map(address)));
        faults.map(|faults| faults.into_keys().collect())
    }

    #[test]
    fn a_gpu_that_is_named_in_an_error_is_lost_and_other_errors_say_nothing() {
        let error = "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error\n";
        assert_eq!(lost(error, 3), Some(vec![1]));
        let both = format!("{error}0, 00000000:3A:00.0\n2, 00000000:3C:00.0\n");
        assert_eq!(lost(&both, 3), Some(vec![1]));
        assert_eq!(lost("Failed to initialize NVML: Driver/library version mismatch\n", 3), None);
        assert_eq!(lost("", 3), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_unlisted_gpus_are_lost_however_the_rest_are_numbered(
            listed in prop::collection::btree_set(0..8usize, 1..=8),
            noise in "[^,]{0,40}",
            ending in "\r?\n",
        ) {
            let row = |(index, gpu): (usize, &usize)| format!("{index}, 00000000:{:02X}:00.0{ending}", 0x3a + gpu);
            let output = format!("{noise}\n{}", String::from_iter(listed.iter().enumerate().map(row)));
            prop_assert_eq!(lost(&output, 8), Some((0..8).filter(|gpu| !listed.contains(gpu)).collect()));
        }
    }
}
