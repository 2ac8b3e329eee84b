//! `CUDA_VISIBLE_DEVICES`, read as CUDA reads it. NVML ignores the variable, so without this a
//! run inside a Slurm job, or on a shared machine, would take GPUs that are someone else's.

use tightknit_scheduler::GpuSet;
use tightknit_topology::Topology;
use tightknit_topology::shared::excerpt;

const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

/// The GPUs that the inherited variable leaves to this process.
#[derive(Debug, PartialEq, Eq)]
pub struct VisibleGpus {
    /// The GPUs that it names.
    pub gpus: GpuSet,
    /// What the user should know about how it was read.
    pub warnings: Vec<String>,
}

impl VisibleGpus {
    /// Whether this process has inherited the variable.
    pub(super) fn are_restricted() -> bool {
        std::env::var_os(VARIABLE).is_some()
    }

    /// Reads this process's variable. Without it, every GPU is visible.
    pub fn inherited(topology: &Topology) -> Self {
        let Some(list) = std::env::var_os(VARIABLE) else {
            return Self { gpus: GpuSet::first(topology.gpu_count()), warnings: Vec::new() };
        };
        let is_in_bus_order =
            std::env::var_os("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
        Self::parse(&list.to_string_lossy(), topology, is_in_bus_order)
    }

    /// An entry is an index, or the start of a UUID. The first that names no GPU ends the list.
    fn parse(list: &str, topology: &Topology, is_in_bus_order: bool) -> Self {
        let mut indices = Vec::new();
        let mut warnings = Vec::new();
        let mut has_index = false;
        for entry in list.split(',').map(str::trim) {
            if let Some(gpu) = gpu_named(entry, topology) {
                indices.push(gpu);
                has_index |= entry.parse::<usize>().is_ok();
                continue;
            }
            // An empty entry and -1 are the usual ways to end the list on purpose.
            if !entry.is_empty() && entry != "-1" {
                warnings.push(format!(
                    "`{}` in {VARIABLE} names no whole GPU of this machine, so the list ends \
                     there, as it does for CUDA",
                    excerpt(entry)
                ));
            }
            break;
        }
        let gpus = GpuSet::from_indices(indices).unwrap_or_default();
        let hides_some = gpus.len() < topology.gpu_count();
        if has_index && hides_some && !is_in_bus_order && has_several_models(topology) {
            warnings.push(format!(
                "the indices in {VARIABLE} are taken as nvidia-smi's, though CUDA numbers unlike \
                 GPUs fastest first; list UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
            ));
        }
        Self { gpus, warnings }
    }
}

fn gpu_named(entry: &str, topology: &Topology) -> Option<usize> {
    if let Ok(index) = entry.parse::<usize>() {
        return (index < topology.gpu_count()).then_some(index);
    }
    if !entry.starts_with("GPU-") {
        return None;
    }
    let prefix = entry.to_ascii_lowercase();
    let mut matches = Vec::new();
    for (index, gpu) in topology.gpus().enumerate() {
        let Some(uuid) = gpu.uuid.as_deref().map(str::to_ascii_lowercase) else { continue };
        if uuid == prefix {
            return Some(index);
        }
        if uuid.starts_with(&prefix) {
            matches.push(index);
        }
    }
    match matches[..] {
        [only] => Some(only),
        _ => None,
    }
}

fn has_several_models(topology: &Topology) -> bool {
    let first_model = topology.gpu(0).map(|gpu| &gpu.model);
    topology.gpus().any(|gpu| Some(&gpu.model) != first_model)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn three_gpus(last_model: &str) -> Topology {
        let document = format!(
            "gpus: [{{uuid: GPU-aa11, model: A}}, {{uuid: GPU-aa22, model: A}}, \
             {{uuid: GPU-bb33, model: {last_model}}}]\n\
             links: [[X, SYS, SYS], [SYS, X, SYS], [SYS, SYS, X]]"
        );
        tightknit_topology::parse(document.as_bytes()).unwrap().topology
    }

    #[test]
    fn a_list_is_read_as_cuda_reads_it() {
        let cases = [
            ("2,0", vec![0, 2], 0),
            (" 1, 2 ", vec![1, 2], 0),
            ("1,", vec![1], 0),
            ("", vec![], 0),
            ("0,2,-1,1", vec![0, 2], 0),
            ("0,3,1", vec![0], 1),
            ("GPU-bb,GPU-AA22", vec![1, 2], 0),
            ("GPU-aa", vec![], 1),
            ("MIG-aa11", vec![], 1),
            ("NoDevFiles", vec![], 1),
        ];
        for (list, gpus, warnings) in cases {
            let visible = VisibleGpus::parse(list, &three_gpus("A"), false);
            assert_eq!(Vec::from_iter(visible.gpus.iter()), gpus, "{list}");
            assert_eq!(visible.warnings.len(), warnings, "{list}");
        }
    }

    #[test]
    fn an_index_among_unlike_gpus_is_doubted_unless_the_order_is_fixed() {
        let doubts = |list, is_in_bus_order| {
            VisibleGpus::parse(list, &three_gpus("B"), is_in_bus_order).warnings.len()
        };
        assert_eq!(doubts("0", false), 1);
        assert_eq!(doubts("0", true), 0);
        assert_eq!(doubts("GPU-bb", false), 0);
        assert_eq!(doubts("0,1,2", false), 0);
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(7450),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn more_entries_never_hide_a_gpu_or_show_one_that_is_not_there(
            start in "(([0-4]|GPU-[ab]{0,2}|-1|\\PC{0,3}),){0,4}",
            rest in "\\PC{0,12}",
        ) {
            let topology = three_gpus("A");
            let shorter = VisibleGpus::parse(&start, &topology, false).gpus;
            let longer = VisibleGpus::parse(&(start + &rest), &topology, false).gpus;
            prop_assert!((shorter - longer).is_empty());
            prop_assert!((longer - GpuSet::first(3)).is_empty());
        }
    }
}
