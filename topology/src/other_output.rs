//! Names the output that people pass in place of a topology, and says what to pass instead.

use crate::error::{Error, excerpt};
use crate::warning::Warning;

/// A tool names itself near the start of its output, so no more than this is searched.
const SEARCHED_BYTES: usize = 256 << 10;

/// What `nvidia-smi` prints before the index or the address of a GPU that it cannot reach.
const LOST_GPU: &str = "Unable to determine the device handle for GPU";

const PASS_MATRIX: &str = "pass the output of `nvidia-smi topo -m`";

/// Some output, known by any of its markers, which are in lower case.
struct Output {
    markers: &'static [&'static str],
    description: &'static str,
    fix: &'static str,
}

const AMD_MARKERS: [&str; 6] = [
    "xgmi",
    "rocm-smi",
    "amd-smi",
    "rocm system management",
    "between two gpus =",
    "link type table",
];

/// The errors of `nvidia-smi`. A description completes "nvidia-smi itself failed: …".
const FAILURES: [Output; 6] = [
    Output {
        markers: &["failed to run topology matrix"],
        description: "it cannot show the matrix, as happens on Windows and in WSL",
        fix: "pass the output of p2pBandwidthLatencyTest, or write the links as YAML",
    },
    Output {
        markers: &["driver/library version mismatch"],
        description: "the loaded driver and its library differ in version",
        fix: "reboot to finish the driver's upgrade, and run it again",
    },
    Output {
        markers: &["nvidia-smi has failed because"],
        description: "it cannot reach the driver",
        fix: "install or load the driver, and run it again",
    },
    Output {
        markers: &["failed to initialize nvml"],
        description: "NVML did not start",
        fix: "run it on the host, or in a container that has access to the GPUs",
    },
    Output {
        markers: &["no devices were found"],
        description: "the driver found no GPU",
        fix: "look for the cause with `dmesg | grep NVRM`",
    },
    Output {
        markers: &[
            "nvidia-smi: command not found",
            "nvidia-smi: not found",
            "command not found: nvidia-smi",
            "'nvidia-smi' not found",
            "'nvidia-smi' is not recognized",
        ],
        description: "it is not installed",
        fix: "run it on a machine that has NVIDIA's driver",
    },
];

/// The first match counts. A description completes "this is …".
const TOOLS: [Output; 14] = [
    Output {
        markers: &["busbw", "avg bus bandwidth"],
        description: "the output of nccl-tests, which times a whole collective and shows no links",
        fix: "pass the output of `nvidia-smi topo -m`, or run the test with \
              NCCL_TOPO_DUMP_FILE=FILE and pass that file",
    },
    Output {
        markers: &["<graphs"],
        description: "NCCL's graph file, which has its rings and trees",
        fix: "pass the file that NCCL_TOPO_DUMP_FILE names",
    },
    Output {
        markers: &["nccl info", "nccl warn"],
        description: "NCCL's log",
        fix: "run the job with NCCL_TOPO_DUMP_FILE=FILE, and pass that file",
    },
    Output {
        markers: &["[cuda bandwidth test]"],
        description: "the output of bandwidthTest, which measures copies to and from the host",
        fix: "pass the output of p2pBandwidthLatencyTest or of `nvidia-smi topo -m`",
    },
    Output {
        markers: &["cuda device query"],
        description: "the output of deviceQuery",
        fix: PASS_MATRIX,
    },
    Output {
        markers: &["nvsmi log", "| nvidia-smi ", "(uuid: gpu-", "memory.total", "<nvidia_smi_log"],
        description: "another report of nvidia-smi, without the links between GPUs",
        fix: PASS_MATRIX,
    },
    Output {
        markers: &["| topology information"],
        description: "the output of `dcgmi topo`",
        fix: PASS_MATRIX,
    },
    Output {
        markers: &["<!doctype topology", "package l#"],
        description: "the output of hwloc's lstopo",
        fix: PASS_MATRIX,
    },
    Output {
        markers: &["3d controller", "vga compatible controller", "-[0000:00]-"],
        description: "the output of lspci",
        fix: PASS_MATRIX,
    },
    Output {
        markers: &["xpu-smi", "npu-smi", "hccs", "hl-smi"],
        description: "from another vendor's accelerators, which are not supported",
        fix: "only NVIDIA's GPUs are",
    },
    Output {
        markers: &["==>lid", "linkup)==>", "ca 'mlx"],
        description: "the output of iblinkinfo or ibstat",
        fix: "for racks and spines, pass the output of ibnetdiscover",
    },
    Output {
        markers: &["name=gpu ", "gres=gpu", "autodetect=nvml"],
        description: "Slurm's description of its nodes",
        fix: "pass a node's `nvidia-smi topo -m`, or `scontrol show topology` for its racks",
    },
    Output {
        markers: &["alloctres", "allocgres"],
        description: "a list of jobs from sacct",
        fix: "pass it to `tightknit simulate --jobs`",
    },
    Output {
        markers: &["yarn.scheduler.capacity."],
        description: "YARN's capacity-scheduler.xml",
        fix: "pass it to `tightknit queues load`",
    },
];

/// Replaces the error of a text that could not be read with the text's name, if it is known.
pub(crate) fn explain(error: Error, text: &str) -> Error {
    if !matches!(error, Error::UnknownFormat | Error::Matrix { .. }) {
        return error;
    }
    let start = text[..text.floor_char_boundary(SEARCHED_BYTES)].to_ascii_lowercase();
    let has_any = |markers: &[&str]| markers.iter().any(|marker| start.contains(marker));
    if let Some(problem) = lost_gpu(text) {
        return Error::OtherOutput(format!("nvidia-smi itself failed: {problem}"));
    }
    if let Some(Output { description, fix, .. }) = FAILURES.iter().find(|it| has_any(it.markers)) {
        return Error::OtherOutput(format!("nvidia-smi itself failed: {description}; {fix}"));
    }
    if has_any(&AMD_MARKERS) {
        return Error::AmdGpus;
    }
    // A damaged matrix often stands among other tools' output, and its own error says more.
    if error == Error::UnknownFormat
        && let Some(Output { description, fix, .. }) = TOOLS.iter().find(|it| has_any(it.markers))
    {
        return Error::OtherOutput(format!("this is {description}; {fix}"));
    }
    error
}

/// Warns if a text that was read also says that a GPU is lost.
pub(crate) fn warn_of_lost_gpu(text: &str) -> Option<Warning> {
    lost_gpu(text).map(Warning::new)
}

/// Words a line such as `… for GPU1: 0000:20:00.0: Unknown Error`. Older drivers give no index.
fn lost_gpu(text: &str) -> Option<String> {
    let (_before, after) = text.split_once(LOST_GPU)?;
    let line = after.lines().next().unwrap_or_default().trim();
    let (gpu, cause) = line.split_once(": ").unwrap_or((line, "no cause given"));
    let space = if gpu.contains(':') { " " } else { "" };
    Some(format!(
        "the driver cannot reach GPU{space}{} ({}); look for Xid 79 in `dmesg`, and power-cycle \
         the node",
        excerpt(gpu),
        excerpt(cause)
    ))
}
