//! Answers the plugin's requests, a line for a line.
//!
//! ```text
//! helper   tightknit-yarn 1 real            the protocol's version, and `real` or `simulated`
//! plugin   7 pack 2 0,1,2,5                 a serial number, the policy, the count, the free ids
//! helper   7 0,1 5 cost 80, proven optimal  that number, the chosen ids, the failed ids, a remark
//! ```
//!
//! `-` is no id. With none chosen the remark is the reason. The failed ids are among the free ones.

use std::io::{BufRead, Read, Write};
use std::sync::Arc;

use tightknit_scheduler::{GpuSet, Policy, Request, Solver};
use tightknit_topology::shared::excerpt;

use crate::machine::Sight;
use crate::{Device, Error, Machine};

const GREETING: &str = "tightknit-yarn 1";
const MAX_REQUEST_BYTES: u64 = 4096;
/// The reason names this many failed GPUs, and counts all.
const MAX_NAMED_FAULTS: usize = 16;

/// Answers until `requests` ends. Without `devices`, an id is taken to be an index.
pub fn choose(
    machine: &Machine,
    devices: &[Device],
    mut requests: impl BufRead,
    mut replies: impl Write,
) -> Result<(), Error> {
    let mut chooser = Chooser::new(machine.sight(), devices);
    chooser.check_devices()?;
    let kind = if chooser.sight.topology.is_simulated() { "simulated" } else { "real" };
    let mut reply = format!("{GREETING} {kind}");
    loop {
        replies.write_all((reply + "\n").as_bytes()).and_then(|()| replies.flush())?;
        let mut line = Vec::new();
        if requests.by_ref().take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        let (serial, request) = read_request(&String::from_utf8_lossy(&line))?;
        let sight = machine.sight();
        if !Arc::ptr_eq(&sight, &chooser.sight) {
            chooser = Chooser::new(sight, devices);
        }
        reply = format!("{serial} {}", chooser.answer(&request)?);
    }
}

fn read_request(line: &str) -> Result<(u64, Request), Error> {
    let read = || {
        let words = Vec::from_iter(line.strip_suffix('\n')?.split_ascii_whitespace());
        let [serial, policy, count, free] = words.try_into().ok()?;
        let mut request = Request::new(count.parse().ok()?, free.parse().ok()?);
        request.policy = match policy {
            "pack" => Policy::Pack,
            "spread" => Policy::Spread,
            _ => return None,
        };
        Some((serial.parse().ok()?, request))
    };
    read().ok_or_else(|| {
        Error::BadInput(format!(
            "`{}` is not a request; write a line like `7 pack 2 0,1,2,5`, of at most {MAX_REQUEST_BYTES} bytes",
            excerpt(line.trim_end())
        ))
    })
}

struct Chooser {
    sight: Arc<Sight>,
    solver: Solver,
    /// Each id, with its present index if it still has one.
    indices: Vec<(usize, Option<usize>)>,
}

impl Chooser {
    fn new(sight: Arc<Sight>, devices: &[Device]) -> Self {
        let indices = match devices {
            [] => (0..sight.topology.gpu_count()).map(|gpu| (gpu, Some(gpu))).collect(),
            _ => devices.iter().map(|device| (device.id, sight.index_of(device))).collect(),
        };
        Self { solver: Solver::new(&sight.topology), sight, indices }
    }

    /// A view of another machine must not pass for one of failed GPUs, which would fail containers.
    fn check_devices(&self) -> Result<(), Error> {
        let found = self.indices.iter().filter(|(_, index)| index.is_some()).count();
        let can_have_lost_some = found > 0 && !self.sight.topology.is_simulated();
        if found == self.indices.len() || can_have_lost_some {
            return Ok(());
        }
        Err(Error::BadInput(format!(
            "only {found} of the NodeManager's {} GPUs are among the {} that are seen here; check NVIDIA_SMI_PATH and --topology",
            self.indices.len(),
            self.sight.topology.gpu_count()
        )))
    }

    /// The index of a GPU that may be handed out, or else why it may not.
    fn healthy(&self, index: Option<usize>) -> Result<usize, String> {
        let index = index.ok_or("the driver no longer lists it")?;
        let withheld = self.sight.topology.gpu(index).and_then(|gpu| gpu.withheld);
        let fault = self.sight.faults.get(&index).cloned();
        fault.or(withheld.map(|reason| format!("it is {reason}"))).map_or(Ok(index), Err)
    }

    fn answer(&self, by_id: &Request) -> Result<String, Error> {
        let is_known = |id: &usize| self.indices.iter().any(|(known, _)| known == id);
        if let Some(id) = by_id.free.iter().find(|id| !is_known(id)) {
            return Err(Error::BadInput(format!("GPU {id} is called free, but is not listed")));
        }
        let (mut healthy, mut failed) = (Vec::new(), Vec::new());
        for &(id, index) in self.indices.iter().filter(|(id, _)| by_id.free.contains(*id)) {
            match self.healthy(index) {
                Ok(index) => healthy.push((id, index)),
                Err(reason) => failed.push((id, reason)),
            }
        }
        let failed_ids = list(failed.iter().map(|(id, _)| *id));
        if healthy.len() < by_id.gpus {
            return Ok(format!("- {failed_ids} {}", shortage(by_id, healthy.len(), &failed)));
        }
        let mut request = *by_id;
        request.free =
            GpuSet::from_indices(healthy.iter().map(|&(_, index)| index)).unwrap_or_default();
        let placement =
            self.solver.place(&request).map_err(|error| Error::BadInput(error.to_string()))?;
        let chosen = healthy.iter().filter(|(_, index)| placement.gpus.contains(*index));
        let proof = match placement.optimal {
            true => "proven optimal".into(),
            false => format!(
                "the best lies between {} and {}",
                placement.lower_bound, placement.upper_bound
            ),
        };
        Ok(format!(
            "{} {failed_ids} cost {}, {proof}",
            list(chosen.map(|(id, _)| *id)),
            placement.cost
        ))
    }
}

fn shortage(request: &Request, healthy: usize, failed: &[(usize, String)]) -> String {
    let named = failed.iter().take(MAX_NAMED_FAULTS);
    format!(
        "too few healthy GPUs: {} wanted, {} free, {healthy} of them healthy{}",
        request.gpus,
        request.free.len(),
        String::from_iter(named.map(|(id, reason)| format!("; GPU {id}: {reason}")))
    )
}

fn list(ids: impl Iterator<Item = usize>) -> String {
    let ids = Vec::from_iter(ids.map(|id| id.to_string()));
    if ids.is_empty() { "-".into() } else { ids.join(",") }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tightknit_agent::Gpus;
    use tightknit_topology::{LinkType, Topology, Weights};

    use super::*;
    use crate::device::Address;

    fn devices(count: usize) -> Vec<Device> {
        (0..count).map(|id| format!("{id}=00000000:{id:02X}:00.0").parse().unwrap()).collect()
    }

    fn converse(devices: &[Device], requests: &str) -> Result<String, String> {
        let gpus = Gpus::Simulated(Topology::simulated_mesh(), None);
        let (machine, mut replies) = (Machine::watch(gpus, Some(Weights::hadoop())), Vec::new());
        choose(&machine.unwrap(), devices, requests.as_bytes(), &mut replies)
            .map_err(|error| error.to_string())?;
        Ok(String::from_utf8(replies).unwrap())
    }

    #[test]
    fn each_request_gets_its_line() {
        assert_eq!(
            converse(&[], "7 pack 2 0,1,3\n8 spread 2 0,1,5\n9 pack 3 0,1\n").unwrap(),
            "tightknit-yarn 1 simulated\n7 0,3 - cost 80, proven optimal\n8 0,5 - cost 300, proven optimal\n\
             9 - - too few healthy GPUs: 3 wanted, 2 free, 2 of them healthy\n"
        );
    }

    #[test]
    fn what_makes_no_sense_ends_the_conversation() {
        let endless = format!("1 pack 1 {}0\n", "0,".repeat(4096));
        for (count, requests, cause) in [
            (9, "", "only 8 of the NodeManager's 9 GPUs"),
            (4, "1 pack 1 3,4\n", "GPU 4 is called free"),
            (8, "1 pack 0 3,4\n", "0 GPUs"),
            (8, "1 --help 1 3,4\n", "is not a request"),
            (8, "1 pack 1 3,4", "is not a request"),
            (8, &endless, "at most 4096 bytes"),
        ] {
            let error = converse(&devices(count), requests).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn ids_outlast_the_indices_when_a_gpu_leaves_the_bus() {
        // GPU 1 has left, so the pair that the NodeManager calls 2 and 3 now has the indices 1 and 2.
        let link = |a, b| if a + b == 3 { LinkType::SingleSwitch } else { LinkType::CrossSocket };
        let sight = Sight {
            topology: Topology::from_links(3, link).unwrap().with_weights(&Weights::default()),
            addresses: [0, 2, 3].map(|bus| Address::read(&format!("0:{bus}:0.0"))).into(),
            faults: Default::default(),
        };
        let chooser = Chooser::new(sight.into(), &devices(4));
        let answer = |count| chooser.answer(&Request::new(count, GpuSet::first(4))).unwrap();
        assert!(answer(2).starts_with("2,3 1 cost"), "{}", answer(2));
        assert!(answer(4).ends_with("3 of them healthy; GPU 1: the driver no longer lists it"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_request_reads_back(serial: u64, count: usize, spread: bool, free in prop::collection::vec(0..128usize, 1..128)) {
            let (word, policy) = if spread { ("spread", Policy::Spread) } else { ("pack", Policy::Pack) };
            let (read, request) = read_request(&format!("{serial} {word} {count} {}\n", list(free.iter().copied())))?;
            prop_assert_eq!((read, request.gpus, request.policy), (serial, count, policy));
            prop_assert_eq!(Some(request.free), GpuSet::from_indices(free));
        }

        #[test]
        fn a_line_with_no_policy_is_refused(line in "([^ps ]{0,6} ){0,5}\\PC{0,3}\n") {
            prop_assert!(read_request(&line).is_err());
        }
    }
}
