//! The flags for cores, host memory and parts of a GPU.

use tightknit_client::{AllocationRequest, Decimal};

/// What each container books beside whole GPUs, or in their place.
#[derive(clap::Args)]
pub struct ResourceArgs {
    /// CPU cores for each container, such as 8 or 0.5 [default: the queue's for each GPU, or none]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    cpus: Option<Decimal>,
    /// Host memory for each container [default: the queue's for each GPU, or none]
    // Slurm's name. Without it, clap would suggest --gpu-memory-mib to whoever types that.
    #[arg(long, alias = "mem", value_name = "MIB", allow_negative_numbers = true)]
    host_memory_mib: Option<u64>,
    /// Give each container this part of one GPU: over 0 and under 1
    #[arg(long, value_name = "F", group = "slice", allow_negative_numbers = true)]
    gpu_fraction: Option<Decimal>,
    /// Give each container the part of one GPU that has this much of its memory
    #[arg(long, value_name = "MIB", group = "slice", allow_negative_numbers = true)]
    gpu_memory_mib: Option<u32>,
    /// Give each container an existing MIG instance of this profile, such as 1g.10gb
    #[arg(long, value_name = "PROFILE", group = "slice")]
    mig: Option<String>,
}

impl ResourceArgs {
    pub fn are_given(&self) -> bool {
        let has_slice =
            self.gpu_fraction.is_some() || self.gpu_memory_mib.is_some() || self.mig.is_some();
        has_slice || self.cpus.is_some() || self.host_memory_mib.is_some()
    }

    pub fn add_to(&self, request: &mut AllocationRequest) {
        request.cpus = self.cpus;
        request.host_memory_mib = self.host_memory_mib;
        request.gpu_fraction = self.gpu_fraction;
        request.gpu_memory_mib = self.gpu_memory_mib;
        request.mig.clone_from(&self.mig);
    }
}
