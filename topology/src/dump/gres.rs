//! Writes a node as Slurm's `gres.conf`.

use crate::graph::Topology;

impl Topology {
    /// A line of Slurm's `gres.conf` for each GPU, with its NVLinks to the others as `Links=`.
    pub fn to_gres_conf(&self) -> String {
        let mut text = String::new();
        if self.is_simulated() {
            text += "# These GPUs are simulated.\n";
        }
        if self.gpus().any(|gpu| gpu.minor.is_none()) {
            text += "# File= assumes that minor numbers equal indices; \
                     check with `nvidia-smi -q | grep Minor`.\n";
        }
        for (index, gpu) in self.gpus().enumerate() {
            let minor = gpu.minor.unwrap_or(index as u32);
            text += &format!("Name=gpu File=/dev/nvidia{minor} Links={}", self.gres_links(index));
            if let Some(reason) = gpu.withheld {
                text += &format!("  # {reason}");
            }
            text += "\n";
        }
        text
    }

    /// The number of NVLinks to each GPU, with -1 for the GPU itself.
    fn gres_links(&self, gpu: usize) -> String {
        let count = |other| match self.link(gpu, other) {
            Some(link) => link.path().nvlinks().to_string(),
            None => "-1".to_owned(),
        };
        (0..self.gpu_count()).map(count).collect::<Vec<_>>().join(",")
    }
}
