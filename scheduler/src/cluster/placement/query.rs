//! What a request asks of the cluster, and the questions to single nodes that follow from it.

use std::sync::Arc;

use super::narrowest::Breadth;
use super::node_query::{GpuFamily, NodeQuery, Question, SharedFilter};
use crate::cluster::model::{AllocationSpec, Conditions, Level, NodeName};
use crate::resources::{Amounts, Slice};
use crate::{Policy, Require};

/// All of a spec that decides where it fits. Specs with equal queries fit alike.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct PlacementQuery {
    /// GPUs in each container.
    pub gpus: usize,
    pub slice: Option<Slice>,
    /// The cores and host memory of each container.
    pub amounts: Amounts,
    pub containers: usize,
    pub policy: Policy,
    pub require: Option<Require>,
    /// The spec's needs, and those of its preferences that have been added. All must hold.
    pub conditions: Vec<Arc<Conditions>>,
    pub mix_models: bool,
    pub span_zones: bool,
    pub node: Option<NodeName>,
    /// The filter of an external gang.
    pub node_filter: Option<SharedFilter>,
    /// The models that the request must keep off, since its queue is at its limit on them.
    pub barred_models: Vec<Conditions>,
    /// While the allocation holds out: the worst placement that will do.
    pub insists_on: Option<Ideal>,
}

/// What an empty cluster offers a query.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Ideal {
    pub level: Level,
    pub breadth: Breadth,
    pub cost: u64,
    /// The NICs that the worst node reaches, if the GPUs talk over the network.
    pub nics: Option<usize>,
}

impl PlacementQuery {
    /// What a spec cannot do without.
    pub fn of(spec: &AllocationSpec) -> Self {
        Self {
            gpus: spec.gpus,
            slice: spec.slice.clone(),
            amounts: spec.amounts,
            containers: spec.containers,
            policy: spec.policy,
            require: spec.require,
            conditions: spec.needs.iter().cloned().collect(),
            mix_models: spec.mix_models,
            span_zones: spec.span_zones,
            node: spec.node.clone(),
            node_filter: spec.external_gang.as_ref().map(|gang| SharedFilter::of(gang)),
            barred_models: Vec::new(),
            insists_on: None,
        }
    }

    pub fn without_hold_out(&self) -> Self {
        Self { insists_on: None, ..self.clone() }
    }

    /// The whole GPUs of all containers.
    pub fn total_gpus(&self) -> usize {
        self.whole_gpus() * self.containers
    }

    /// The whole GPUs of one container.
    pub fn whole_gpus(&self) -> usize {
        if self.slice.is_some() { 0 } else { self.gpus }
    }

    /// Whether the query asks for whole GPUs and nothing else.
    pub fn is_plain(&self) -> bool {
        self.slice.is_none() && self.amounts.is_none()
    }

    /// The widest level that will do.
    pub fn widest_level(&self) -> Level {
        let needed = self.conditions.iter().filter_map(|conditions| conditions.level);
        let widest = needed.min().unwrap_or(Level::Anywhere);
        match self.insists_on {
            Some(ideal) if self.containers > 1 => widest.min(ideal.level),
            _ => widest,
        }
    }

    /// Asks a node whether it holds all the containers. With `linked`, NVLinks must connect them.
    pub fn all_on_one_node(&self, family: Option<GpuFamily>, linked: bool) -> NodeQuery {
        let question = Question::HoldsAll {
            containers: self.containers,
            linked,
            ideal_cost: self.insists_on.map(|ideal| ideal.cost),
        };
        self.node_query(question, self.policy, family)
    }

    /// Asks a node how many of the containers it holds.
    pub fn count_on_one_node(&self, family: Option<GpuFamily>) -> NodeQuery {
        self.node_query(Question::HowMany, Policy::Pack, family)
    }

    /// Asks a node whether it is of any use: whether it holds at least one container.
    pub fn least_on_one_node(&self) -> NodeQuery {
        if self.containers == 1 {
            self.all_on_one_node(None, self.widest_level() == Level::Nvlink)
        } else {
            self.count_on_one_node(None)
        }
    }

    fn node_query(
        &self,
        question: Question,
        policy: Policy,
        family: Option<GpuFamily>,
    ) -> NodeQuery {
        NodeQuery {
            question,
            gpus: self.gpus,
            slice: self.slice.clone(),
            amounts: self.amounts,
            most_containers: if self.is_plain() { usize::MAX } else { self.containers },
            policy,
            require: self.require,
            conditions: self.conditions.clone(),
            family,
            node_filter: self.node_filter.clone(),
            barred_models: self.barred_models.clone(),
        }
    }
}
