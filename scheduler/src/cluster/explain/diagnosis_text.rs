//! A diagnosis in words, as in "0 of 40 nodes fit: 31 have under 4 free GPUs, 9 are cordoned".

use super::diagnosis::{Diagnosis, DomainShortage, NodeShortage, NodeTally, Shortage};
use super::terms::noun;
use crate::cluster::model::{Closure, Level, Owner};
use crate::cluster::placement::UnfitReason;
use crate::cluster::words::{counted, in_thousandths};
use crate::resources::{Hindrance, Slice};

/// What a diagnosis is a diagnosis of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occupancy {
    AsItIs,
    /// The cluster with every GPU free, of which "too few free GPUs" would be misleading.
    AllFree,
}

/// What is said of some nodes.
enum Predicate {
    /// Completes "the node has …".
    Has(String),
    /// Completes "the node is …".
    Is(&'static str),
}

impl Diagnosis {
    pub(super) fn describe(&self, occupancy: Occupancy) -> String {
        let containers = counted(self.query.containers, "container");
        let gang = match (&self.query.slice, self.query.gpus) {
            (Some(slice), _) => format!("{containers} of {slice}"),
            (None, 0) => format!("{containers} without a GPU"),
            (None, gpus) => format!("{containers} of {}", counted(gpus, "GPU")),
        };
        match &self.shortage {
            Shortage::NoNodes => "0 of 0 nodes fit: no node is registered".into(),
            Shortage::NodeRemoved(node) => {
                format!("0 of 0 nodes fit: node {node} has been removed")
            }
            Shortage::NoNodeFits(nodes) => self.describe_tally(nodes, occupancy),
            Shortage::TooLittleRoom { room, nodes } => {
                let nodes = self.describe_tally(nodes, occupancy);
                format!("there is room for {room} of {gang}; {nodes}")
            }
            Shortage::NoSingleModel { most, mixing_would_help } => {
                let advice = if *mixing_would_help {
                    "`mix_models` would let it use several"
                } else {
                    "a gang does not mix models unless told to, and never real GPUs with simulated"
                };
                format!("no one GPU model has room for {gang}, the most is for {most}; {advice}")
            }
            Shortage::NotIdeal(ideal) => {
                format!("no {} holds {gang} at 1.0 × ideal", noun(ideal.level))
            }
            Shortage::NotWithinLevel { nodes, domains } => {
                let mut parts = Vec::new();
                if let Some(nodes) = nodes {
                    parts.push(self.describe_node_shortage(nodes, &gang));
                }
                if let Some(domains) = domains {
                    parts.push(describe_domain_shortage(domains, &gang));
                }
                parts.join("; ")
            }
        }
    }

    fn describe_tally(&self, tally: &NodeTally, occupancy: Occupancy) -> String {
        let mut fitting = tally.total;
        let mut clauses = Vec::new();
        for &(reason, nodes) in &tally.unfit {
            fitting -= nodes;
            clauses.push(match (self.predicate(reason, occupancy), nodes) {
                (Predicate::Has(what), 1) => format!("1 has {what}"),
                (Predicate::Has(what), _) => format!("{nodes} have {what}"),
                (Predicate::Is(what), 1) => format!("1 is {what}"),
                (Predicate::Is(what), _) => format!("{nodes} are {what}"),
            });
        }

        let object = if self.query.containers > 1 { " a container" } else { "" };
        let summary = format!("{fitting} of {} nodes fit{object}", tally.total);
        if clauses.is_empty() {
            return format!("{summary}, and there are no more");
        }
        format!("{summary}: {}", clauses.join(", "))
    }

    fn predicate(&self, reason: UnfitReason, occupancy: Occupancy) -> Predicate {
        use Predicate::{Has, Is};
        let gpus = self.query.gpus;
        let conditions = self.query.conditions.iter();
        let amounts = self.query.amounts;
        let free = if occupancy == Occupancy::AsItIs { " free" } else { "" };
        match reason {
            UnfitReason::TooFewFreeGpus => Has(match occupancy {
                _ if gpus == 1 => "no free GPU".into(),
                Occupancy::AsItIs => format!("under {gpus} free GPUs"),
                Occupancy::AllFree => format!("under {gpus} GPUs"),
            }),
            UnfitReason::TooManyWithheldGpus => {
                Has("too many GPUs withheld (in MIG mode, time-sliced or lost)".into())
            }
            UnfitReason::NoRoomForSlice => Has(match &self.query.slice {
                Some(Slice::Mig(profile)) => format!("no free MIG instance of profile {profile}"),
                Some(fraction) => format!("no room for {fraction}"),
                None => "no room".into(),
            }),
            UnfitReason::NoSuchProfile => {
                let profile = self.query.slice.as_ref().and_then(Slice::mig_profile);
                Has(format!("no MIG instance of profile {}", profile.unwrap_or_default()))
            }
            UnfitReason::TooFewCores => {
                Has(format!("under {}{free}", in_thousandths(amounts.millicpus as usize, "core")))
            }
            UnfitReason::TooLittleHostMemory => {
                Has(format!("under {} MiB of host memory{free}", amounts.host_memory_mib))
            }
            UnfitReason::UnknownCores => Has("no known `cpus`".into()),
            UnfitReason::UnknownHostMemory => Has("no known `host_memory_mib`".into()),
            UnfitReason::UnknownGpuMemory => Has("GPUs whose memory is unknown".into()),
            UnfitReason::NoNvlinkSet => Has(format!("no NVLink set of {gpus}")),
            UnfitReason::NoSocketSet => Has(format!("no set of {gpus} within one socket")),
            UnfitReason::OutOfSteps => Has("no set that the step budget could find".into()),
            UnfitReason::NoIdealSet => Has("no ideal set".into()),
            UnfitReason::Hindered(hindrance) => Has(describe_hindrance(hindrance).into()),
            UnfitReason::Closed(Closure::Cordoned) => Is("cordoned"),
            UnfitReason::Closed(Closure::SilentAgent) => Has("a silent agent".into()),
            UnfitReason::Closed(Closure::Unconfirmed) => Is("unconfirmed since a restore"),
            UnfitReason::NoLauncher => Has("no agent that starts ranks".into()),
            UnfitReason::AgentTooOld => Has("an agent that is too old to run jobs".into()),
            UnfitReason::MeasuredSlow => Is("measured slow"),
            UnfitReason::MissingLabel => {
                let labels = conditions.flat_map(|each| &each.labels);
                let labels: Vec<_> =
                    labels.map(|(name, value)| format!("{name}={value}")).collect();
                Has(format!("no label {}", labels.join(" or no ")))
            }
            UnfitReason::WrongModel | UnfitReason::WrongFamily => {
                let models: Vec<_> = conditions.filter_map(|each| each.model.as_deref()).collect();
                Has(too_few(gpus, &format!("of model {}", models.join(" and "))))
            }
            UnfitReason::TooLittleMemory => {
                let mut memory_mib =
                    conditions.filter_map(|each| each.memory_mib).max().unwrap_or(0);
                if let Some(Slice::MemoryMib(of_slice)) = self.query.slice {
                    memory_mib = memory_mib.max(of_slice);
                }
                Has(too_few(gpus, &format!("with {memory_mib} MiB")))
            }
            UnfitReason::BarredModel => {
                let models =
                    self.query.barred_models.iter().filter_map(|each| each.model.as_deref());
                let models = models.collect::<Vec<_>>().join(" or ");
                Has(format!("model {models}, on which the queue would pass its limit"))
            }
            UnfitReason::FarFromNic => Has(too_few(gpus, "near a NIC")),
            // Node filters come from the Kubernetes controller, so these speak its users' language.
            UnfitReason::OverCapacity => {
                Has("too little left of what else the pods request".into())
            }
            UnfitReason::FilteredOut => {
                Is("ruled out by the pods' selectors or tolerations, or not ready")
            }
            UnfitReason::WrongOwner(Owner::Kubelet) => Is("owned by a kubelet"),
            UnfitReason::WrongOwner(Owner::NodeManager) => Is("owned by a NodeManager"),
            UnfitReason::WrongOwner(Owner::Service) => Is("not owned by a kubelet"),
        }
    }

    fn describe_node_shortage(&self, shortage: &NodeShortage, gang: &str) -> String {
        match shortage {
            NodeShortage::TooSmall { total, most } => {
                format!("0 of {total} nodes hold {gang}: the most is {most}")
            }
            NodeShortage::NotLinked { total } => format!(
                "0 of {total} nodes hold {gang}: those with room have no NVLink set of {}",
                self.query.total_gpus()
            ),
        }
    }
}

fn describe_domain_shortage(shortage: &DomainShortage, gang: &str) -> String {
    match shortage {
        DomainShortage::NoDomains(level) => {
            let domain = noun(*level);
            format!("no registered node is in any {domain}, and nothing tighter holds {gang}")
        }
        DomainShortage::TooSmall { level: Level::Anywhere, total, roomiest, room } => {
            let roomiest = roomiest.as_deref().unwrap_or("the nodes without a zone");
            format!(
                "0 of {total} zones hold {gang}: the roomiest, {roomiest}, holds {room}; \
                 `span_zones` would let it use several"
            )
        }
        DomainShortage::TooSmall { level, total, roomiest, room } => {
            let domain = noun(*level);
            let roomiest = roomiest.as_deref().unwrap_or_default();
            format!("0 of {total} {domain}s hold {gang}: the roomiest, {roomiest}, holds {room}")
        }
    }
}

fn describe_hindrance(hindrance: Hindrance) -> &'static str {
    match hindrance {
        Hindrance::Claimed => "room that is kept for a waiting allocation",
        Hindrance::Faulty => "a faulty GPU",
        Hindrance::Busy => "a GPU that is busy with a process of no allocation",
        Hindrance::HeldBack => "GPUs of an ended job that are not yet reported idle",
    }
}

/// Says that a node has fewer GPUs of some `kind` than a container needs.
fn too_few(gpus: usize, kind: &str) -> String {
    match gpus {
        0 | 1 => format!("no GPU {kind}"),
        _ => format!("under {gpus} GPUs {kind}"),
    }
}
