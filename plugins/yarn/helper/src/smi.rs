//! Reads the GPUs through `nvidia-smi`, as Hadoop's plugin does, where NVML does not load.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use tightknit_topology::shared::excerpt;
use tightknit_topology::{MAX_INPUT_BYTES, Topology};
use wait_timeout::ChildExt;

use crate::device::{Device, PciAddress};

const PATH_VARIABLE: &str = "NVIDIA_SMI_PATH";
const USUAL_PATHS: [&str; 3] =
    ["/usr/bin/nvidia-smi", "/bin/nvidia-smi", "/usr/local/nvidia/bin/nvidia-smi"];
const RUN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a killed process is waited for. One that is stuck in the driver outlives its kill.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

/// The `nvidia-smi` program.
pub struct Smi {
    path: PathBuf,
}

impl Smi {
    pub fn find() -> Result<Self, String> {
        let named = std::env::var_os(PATH_VARIABLE).map(PathBuf::from);
        let mut candidates = named.into_iter().chain(USUAL_PATHS.map(PathBuf::from));
        let Some(path) = candidates.find(|path| path.is_file()) else {
            return Err(format!("there is no nvidia-smi; set {PATH_VARIABLE} to its path"));
        };
        // With `./` before it, a bare name is not looked up in PATH.
        Ok(Self { path: Path::new(".").join(path) })
    }

    pub fn topology(&self) -> Result<Topology, String> {
        let matrix = self.run(&["topo", "-m"])?;
        let reading = tightknit_topology::parse(matrix.as_bytes()).map_err(|error| {
            format!(
                "`{} topo -m` prints `{}`: {error}",
                self.path.display(),
                excerpt(matrix.trim())
            )
        })?;
        for warning in &reading.warnings {
            tracing::warn!("{warning}");
        }
        Ok(reading.topology)
    }

    pub fn list_gpus(&self) -> Result<GpuList, String> {
        let output = self.run(&["--query-gpu=index,pci.bus_id", "--format=csv,noheader"])?;
        Ok(GpuList::parse(&output))
    }

    /// Returns the output, whatever the exit code. With one GPU lost the code is not 0, and the
    /// output still names the rest.
    fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let command_line = format!("{} {}", self.path.display(), arguments.join(" "));
        let mut child = Command::new(&self.path)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| format!("`{command_line}` does not start: {error}"))?;
        let start = Instant::now();
        let output = child.stdout.take().and_then(read_with_timeout);
        wait_or_kill(&mut child, RUN_TIMEOUT.saturating_sub(start.elapsed()));
        output.ok_or_else(|| {
            format!("`{command_line}` gave no answer within {} s", RUN_TIMEOUT.as_secs())
        })
    }
}

/// Reads on another thread, because a read of a pipe cannot time out.
fn read_with_timeout(pipe: ChildStdout) -> Option<String> {
    let (sender, receiver) = mpsc::channel();
    let read = move || {
        let mut output = Vec::new();
        // One byte over the limit makes the parser refuse the output.
        let _ = pipe.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut output);
        let _ = sender.send(output);
    };
    thread::Builder::new().name("nvidia-smi".into()).spawn(read).ok()?;
    let output = receiver.recv_timeout(RUN_TIMEOUT).ok()?;
    Some(String::from_utf8_lossy(&output).into_owned())
}

fn wait_or_kill(child: &mut Child, timeout: Duration) {
    if let Ok(Some(_)) = child.wait_timeout(timeout) {
        return;
    }
    if child.kill().is_ok() {
        let _ = child.wait_timeout(KILL_TIMEOUT);
    }
}

/// What `nvidia-smi --query-gpu` printed.
pub struct GpuList {
    /// The GPUs that answered.
    listed: Vec<Device>,
    /// All other lines, in lower case.
    messages: String,
}

impl GpuList {
    fn parse(output: &str) -> Self {
        let mut listed = Vec::new();
        let mut messages = String::new();
        for line in output.lines() {
            if let Some(device) = Device::parse(line, ',') {
                listed.push(device);
            } else {
                messages.push_str(&line.to_lowercase());
                messages.push('\n');
            }
        }
        Self { listed, messages }
    }

    pub fn address_of(&self, index: usize) -> Option<PciAddress> {
        self.listed.iter().find(|device| device.id == index).map(|device| device.address)
    }

    /// Which of the GPUs at these addresses are lost, by index. `None` if the output says nothing
    /// about any GPU.
    pub fn faults(&self, addresses: &[Option<PciAddress>]) -> Option<BTreeMap<usize, String>> {
        let mut faults = BTreeMap::new();
        for (index, &address) in addresses.iter().enumerate() {
            if self.is_lost(address) {
                faults.insert(index, "nvidia-smi cannot reach it".into());
            }
        }
        if self.listed.is_empty() && faults.is_empty() {
            return None;
        }
        Some(faults)
    }

    fn is_lost(&self, address: Option<PciAddress>) -> bool {
        // Older drivers name the lost GPU in an error, and list no other.
        if self.listed.is_empty() {
            return address.is_some_and(|address| self.messages.contains(&address.to_string()));
        }
        !self.listed.iter().any(|device| Some(device.address) == address)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lost(output: &str, count: usize) -> Option<Vec<usize>> {
        let address = |gpu| PciAddress::parse(&format!("0000:{:02x}:00.0", 0x3a + gpu));
        let addresses: Vec<_> = (0..count).map(address).collect();
        let faults = GpuList::parse(output).faults(&addresses)?;
        Some(faults.into_keys().collect())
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
            let mut output = format!("{noise}\n");
            for (index, gpu) in listed.iter().enumerate() {
                output += &format!("{index}, 00000000:{:02X}:00.0{ending}", 0x3a + gpu);
            }
            let unlisted = (0..8).filter(|gpu| !listed.contains(gpu)).collect();
            prop_assert_eq!(lost(&output, 8), Some(unlisted));
        }
    }
}
