//! What only a live machine or a P2P test shows. It changes from moment to moment, concerns the host
//! or only explains a link, so it is kept out of the topology, which is stored and compared.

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
    /// A pair has no P2P because a card does not support it. The lower index comes first.
    CardLacksP2p { gpus: [usize; 2] },
    /// A pair measured at under half of its speed without P2P. The speeds are in MB/s.
    SlowerWithP2p { gpus: [usize; 2], with_p2p: u32, without_p2p: u32 },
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
            Self::SlotWidth { .. }
            | Self::NoImexChannel
            | Self::CardLacksP2p { .. }
            | Self::SlowerWithP2p { .. } => return None,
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
