//! Chooses nodes and GPU sets for one round's pods, in turn. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rustc_hash::FxHashMap;
use tightknit_scheduler::GpuSet;

use super::candidate::{Candidate, SetChooser, Unfit, best_set};
use super::pod_claims::PodClaims;
use crate::controller::cache::dra::{GpuNeed, Selectors};
use crate::controller::cache::{Cache, NodeSnapshot, Pod, gpu_set};
use crate::controller::extender::required_links;
use crate::controller::gang::PodNeeds;

/// How many kinds of pod that do not fit are remembered in a round.
const MAX_MISFITS: usize = 256;
/// How long a new node's links are waited for. After that it is used without them.
const REPORT_PATIENCE: SignedDuration = SignedDuration::from_secs(60);

#[derive(Debug, Clone, PartialEq)]
pub enum Choice {
    Gpus {
        node: String,
        uuids: Vec<String>,
    },
    /// Nothing fits now, for this reason.
    NoFit(String),
    /// The pod's annotations are wrong.
    Invalid(String),
}

pub struct Planner {
    /// In order of name.
    nodes: Vec<Candidate>,
    snapshot: NodeSnapshot,
    /// The GPUs of each of `nodes` that some selectors match.
    selections: FxHashMap<Arc<Selectors>, Arc<[GpuSet]>>,
    /// Pods that did not fit since room last grew. A later one that is alike will not fit either.
    misfits: Vec<(Arc<Pod>, Choice)>,
}

impl Planner {
    pub fn new(cache: &Cache, now: Timestamp) -> Self {
        let mut nodes = Vec::new();
        for (name, dra) in &cache.dra.nodes {
            let Some(info) = cache.nodes.get(name) else { continue };
            let Some(kube) = info.kube.clone() else { continue };
            let service = info.service.clone().filter(|_| dra.devices.has_topology);
            let mut taken = dra.allocated;
            let mut granted = GpuSet::EMPTY;
            if let Some(service) = &service {
                taken |= service.faulty_gpus();
                for gpus in service.view.allocations.values() {
                    granted |= gpu_set(gpus);
                }
            }
            nodes.push(Candidate {
                kube,
                service,
                is_new: now.duration_since(dra.devices.published_at) < REPORT_PATIENCE,
                devices: Arc::clone(&dra.devices),
                taken,
                booked: GpuSet::EMPTY,
                granted,
            });
        }
        let snapshot = cache.snapshot();
        Self { nodes, snapshot, selections: FxHashMap::default(), misfits: Vec::new() }
    }

    /// Keeps other pods off the GPUs of a copy, and counts its pod's requests on the node.
    pub fn add_pin(&mut self, pod: &Arc<Pod>, node: &str, gpus: GpuSet) {
        if let Some(position) = self.position(node) {
            self.nodes[position].taken |= gpus;
            self.snapshot.add_granted_pod(node, pod);
        }
    }

    /// Keeps other pods off the GPUs of a grant.
    pub fn add_booking(&mut self, node: &str, gpus: GpuSet) {
        if let Some(position) = self.position(node) {
            self.nodes[position].booked |= gpus;
        }
    }

    /// Chooses for a pod, and keeps later pods off its GPUs. It avoids the `refused` nodes.
    pub fn choose(&mut self, state: &PodClaims, need: &GpuNeed, refused: &[String]) -> Choice {
        if let Some(pin) = state.newest_pin() {
            // The pod is still assumed on the node of its last choice, and must not fill it itself.
            self.snapshot.remove_pod(&pin.node, &state.pod.uid);
            self.misfits.clear();
        }
        let outcome = match &state.granted_node {
            Some(node) => self.choose_on_granted_node(state, need, node),
            None => self.choose_anywhere(&state.pod, need, refused),
        };
        let (position, gpus) = match outcome {
            Ok(found) => found,
            Err(choice) => return choice,
        };
        let candidate = &mut self.nodes[position];
        candidate.booked -= state.booked_gpus;
        let node = candidate.kube.name.clone();
        let uuids = candidate.devices.uuids(gpus);
        self.add_pin(&state.pod, &node, gpus);
        Choice::Gpus { node, uuids }
    }

    /// The booked set if it can be had. The service knows no selectors, and hears of a rival's GPUs
    /// only once they are prepared. If we take another set, the booking follows it later.
    fn choose_on_granted_node(
        &self,
        state: &PodClaims,
        need: &GpuNeed,
        name: &str,
    ) -> Result<(usize, GpuSet), Choice> {
        let no_fit = || Choice::NoFit(format!("the granted node {name} has no free set any more"));
        let position = self.position(name).ok_or_else(no_fit)?;
        let node = &self.nodes[position];
        let service = node.service.as_ref().ok_or_else(no_fit)?;
        let booked_for_others = node.booked - state.booked_gpus;
        let free = node.devices.matching_gpus(&need.selectors) - node.taken - booked_for_others;
        if (state.booked_gpus & free).len() == need.count {
            return Ok((position, state.booked_gpus));
        }
        let best = best_set(&service.solver, need.count, free, state.pod.required_links());
        Ok((position, best.ok_or_else(no_fit)?.gpus))
    }

    fn choose_anywhere(
        &mut self,
        pod: &Arc<Pod>,
        need: &GpuNeed,
        refused: &[String],
    ) -> Result<(usize, GpuSet), Choice> {
        if !refused.is_empty() {
            return self.search(pod, need, refused);
        }
        if let Some((_, choice)) = self.misfits.iter().find(|(other, _)| fit_alike(pod, other)) {
            return Err(choice.clone());
        }
        let outcome = self.search(pod, need, &[]);
        if let Err(choice) = &outcome
            && self.misfits.len() < MAX_MISFITS
        {
            self.misfits.push((Arc::clone(pod), choice.clone()));
        }
        outcome
    }

    fn search(
        &mut self,
        pod: &Arc<Pod>,
        need: &GpuNeed,
        refused: &[String],
    ) -> Result<(usize, GpuSet), Choice> {
        let require = required_links(pod).map_err(Choice::Invalid)?;
        let selections = self.selections(&need.selectors);
        let needs = PodNeeds::of(std::slice::from_ref(pod), "");
        let mut sets = SetChooser { count: need.count, require, known: FxHashMap::default() };
        let mut unfit: BTreeMap<Unfit, usize> = BTreeMap::new();
        let mut best = None;
        for (position, (node, &matching)) in self.nodes.iter().zip(&*selections).enumerate() {
            let outcome = sets.offer_of(node, matching).and_then(|(rank, gpus)| {
                // The pod's other needs are slow to check, and matter only for a better node.
                if best.is_none_or(|(best_rank, _)| rank < best_rank) {
                    self.check_room(&needs, &node.kube.name, refused)?;
                    best = Some((rank, (position, gpus)));
                }
                Ok(())
            });
            if let Err(reason) = outcome {
                *unfit.entry(reason).or_default() += 1;
            }
        }
        best.map(|(_, found)| found).ok_or_else(|| Choice::NoFit(no_fit_reason(need, &unfit)))
    }

    fn check_room(&self, needs: &PodNeeds, node: &str, refused: &[String]) -> Result<(), Unfit> {
        if refused.iter().any(|name| name == node) {
            return Err(Unfit::Refused);
        }
        match self.snapshot.headroom(node) {
            Some(headroom) if needs.has_room_apart_from_gpus(&headroom) => Ok(()),
            _ => Err(Unfit::NoRoom),
        }
    }

    fn selections(&mut self, selectors: &Arc<Selectors>) -> Arc<[GpuSet]> {
        let select = || self.nodes.iter().map(|it| it.devices.matching_gpus(selectors)).collect();
        Arc::clone(self.selections.entry(Arc::clone(selectors)).or_insert_with(select))
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.nodes.binary_search_by(|node| node.kube.name.as_str().cmp(name)).ok()
    }
}

fn fit_alike(a: &Pod, b: &Pod) -> bool {
    let constraints = [a, b].map(|pod| pod.pending.as_ref().map(|it| &it.constraints));
    a.verdict == b.verdict
        && a.requests == b.requests
        && a.host_ports == b.host_ports
        && constraints[0] == constraints[1]
        && required_links(a) == required_links(b)
}

fn no_fit_reason(need: &GpuNeed, unfit: &BTreeMap<Unfit, usize>) -> String {
    if unfit.is_empty() {
        return "no node has a ResourceSlice of NVIDIA's driver".into();
    }
    let total: usize = unfit.values().sum();
    let parts: Vec<String> = unfit.iter().map(|(why, count)| format!("{count} {why}")).collect();
    format!("0 of {total} nodes fit a claim for {}: {}", need.count, parts.join(", "))
}
