//! The node's GPUs as last seen. A thread keeps looking, so that no answer waits for the driver.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use tightknit_agent::Gpus;
use tightknit_agent::shared::Senses;
use tightknit_topology::{Topology, Weights};

use crate::Error;
use crate::device::{Address, Device};
use crate::smi::Smi;

const LOOK_TIME: Duration = Duration::from_millis(250);

/// Keeps watch on a node's GPUs until it is dropped.
#[derive(Debug)]
pub struct Machine(Arc<Mutex<Arc<Sight>>>);

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Sight {
    pub topology: Topology,
    /// By index. Simulated GPUs have none, and a lost one may not.
    pub addresses: Vec<Option<Address>>,
    /// Why a GPU must not be handed out, by index.
    pub faults: BTreeMap<usize, String>,
}

enum Source {
    Senses(Box<Senses>),
    /// With what it showed last, and the time between two probes.
    Smi(Smi, Box<Sight>, Duration),
}

impl Machine {
    /// Reads real GPUs through NVML, or else `nvidia-smi`. `weights` replace the topology's own.
    pub fn watch(gpus: Gpus, weights: Option<Weights>) -> Result<Self, Error> {
        let mut source = Source::open(gpus)?;
        let weigh = move |mut sight: Sight| {
            sight.topology = weights.iter().fold(sight.topology, Topology::with_weights);
            Arc::new(sight)
        };
        let latest = Arc::new(Mutex::new(weigh(source.look())));
        let watched = Arc::downgrade(&latest);
        thread::Builder::new().name("machine".into()).spawn(move || {
            loop {
                source.await_next_look();
                let sight = weigh(source.look());
                let Some(latest) = watched.upgrade() else { return };
                let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
                if *latest != sight {
                    *latest = sight;
                }
            }
        })?;
        Ok(Self(latest))
    }

    /// It is the same `Arc` for as long as nothing changes.
    pub(crate) fn sight(&self) -> Arc<Sight> {
        Arc::clone(&self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Sight {
    /// A device's present index, unless it has left the machine.
    pub fn index_of(&self, device: &Device) -> Option<usize> {
        let by_address = self.addresses.iter().position(|&known| known == Some(device.address));
        by_address.or((self.addresses.get(device.id) == Some(&None)).then_some(device.id))
    }
}

impl Source {
    fn open(gpus: Gpus) -> Result<Self, Error> {
        let probe_interval = if let Gpus::Real(_, interval) = gpus { Some(interval) } else { None };
        match (Senses::start(gpus), probe_interval) {
            (Ok(senses), _) => Ok(Self::Senses(senses.into())),
            (Err(error), None) => Err(error.into()),
            (Err(error), Some(interval)) => Self::through_smi(interval)
                .map_err(|problem| Error::NoGpus(format!("{problem}; through NVML: {error}"))),
        }
    }

    fn through_smi(probe_interval: Duration) -> Result<Self, String> {
        let smi = Smi::find()?;
        let (topology, call) = (smi.topology()?, smi.roll_call()?);
        let addresses = Vec::from_iter((0..topology.gpu_count()).map(|gpu| call.address_of(gpu)));
        let faults = call.faults(&addresses).unwrap_or_default();
        tracing::warn!("NVML cannot be used, so a GPU's Xids go unseen; nvidia-smi stands in");
        Ok(Self::Smi(smi, Sight { topology, addresses, faults }.into(), probe_interval))
    }

    fn await_next_look(&mut self) {
        let Self::Smi(smi, sight, probe_interval) = self else { return thread::sleep(LOOK_TIME) };
        thread::sleep(*probe_interval);
        match smi.roll_call().map(|call| call.faults(&sight.addresses)) {
            Ok(Some(faults)) if faults != sight.faults => {
                tracing::warn!(?faults, "the faulty GPUs have changed");
                sight.faults = faults;
            }
            Ok(Some(_)) => {}
            Ok(None) => tracing::warn!("nvidia-smi names no GPU; their health stands as it was"),
            Err(problem) => tracing::warn!("{problem}; the GPUs' health stands as it was"),
        }
    }

    fn look(&mut self) -> Sight {
        let senses = match self {
            Self::Senses(senses) => senses,
            Self::Smi(_, sight, _) => return Sight::clone(sight),
        };
        let faults = senses.look(Vec::new()).0.into_iter().map(|fault| (fault.gpu, fault.reason));
        let topology = senses.topology().clone();
        // A file's addresses are those of another machine.
        let addresses = (topology.gpus())
            .map(|gpu| gpu.pci_address.as_deref().filter(|_| !topology.is_simulated()))
            .map(|address| address.and_then(Address::read));
        Sight { addresses: addresses.collect(), faults: faults.collect(), topology }
    }
}
