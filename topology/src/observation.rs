//! What only a live machine shows. It changes from moment to moment or concerns the host, so it is
//! kept out of the topology, which is stored and compared.

use crate::driver_fault::DriverFault;
use crate::read::Reading;
use crate::warning::Warning;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Observation {
    /// The GPU cannot run CUDA or needs a reset.
    Fault { gpu: usize, fault: DriverFault },
    /// The driver does not list the GPU's processes.
    ProcessesUnlisted { gpu: usize },
    /// The GPU's slot offers this many PCIe lanes.
    SlotWidth { gpu: usize, lanes: u32 },
    /// The GPUs are on an NVLink fabric that spans nodes, and the machine has no IMEX channel.
    NoImexChannel,
}

impl Observation {
    /// What every user of the machine should be told, and not only one who runs the doctor.
    pub fn warning(&self) -> Option<Warning> {
        let text = match self {
            Self::Fault { gpu, fault } => format!("GPU{gpu} is faulty: {fault}"),
            Self::ProcessesUnlisted { gpu } => format!(
                "the driver does not list the processes of GPU{gpu}, so it counts as idle even if \
                 another program uses it"
            ),
            Self::SlotWidth { .. } | Self::NoImexChannel => return None,
        };
        Some(Warning::new(text))
    }
}

impl Reading {
    /// The GPUs that the driver says cannot run CUDA or need a reset. A file shows none.
    #[doc(hidden)]
    pub fn faulty_gpus(&self) -> Vec<usize> {
        let mut gpus = Vec::new();
        for observation in &self.observations {
            if let Observation::Fault { gpu, .. } = *observation
                && !gpus.contains(&gpu)
            {
                gpus.push(gpu);
            }
        }
        gpus
    }
}
