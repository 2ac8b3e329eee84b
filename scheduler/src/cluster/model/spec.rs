//! What an allocation asks for.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightknit_topology::{MAX_GPUS, MigInstance};

use super::conditions::{Conditions, Level};
use super::external_gang::{ExternalGang, Member};
use super::limits::{MAX_ALLOCATION_GPUS, MAX_CONTAINERS};
use super::names::NodeName;
use super::queues::DEFAULT_QUEUE;
use super::refusal::Refusal;
use super::text::{check_tenant_name, check_tenant_uid, check_text};
use crate::resources::{Amounts, MILLI, Slice};
use crate::{Policy, Require};

/// What an allocation asks for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AllocationSpec {
    /// GPUs in each container. It is 1 with a `slice`, and may be 0 with `amounts`.
    pub gpus: usize,
    /// The part of its one GPU that each container gets; `None` for whole GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice: Option<Slice>,
    /// The cores and host memory of each container.
    #[serde(default, skip_serializing_if = "Amounts::is_none")]
    pub amounts: Amounts,
    /// Those of the `amounts` that are the queue's defaults, because the request named none.
    #[serde(default, skip_serializing_if = "Amounts::is_none")]
    pub amounts_from_queue: Amounts,
    /// What a container without whole GPUs counts against its queue, in thousandths of a GPU. The
    /// core sets it, since it depends on the cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container_charge: Option<u32>,
    /// How many containers, all or nothing.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub containers: usize,
    /// Pack or spread, within each node.
    pub policy: Policy,
    /// A condition on the links of each container.
    pub require: Option<Require>,
    /// Further conditions without which the allocation does not fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<Arc<Conditions>>,
    /// Conditions that the allocation gets if they can be had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefers: Option<Arc<Conditions>>,
    /// Whether a gang may have GPUs of several models.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mix_models: bool,
    /// Whether a gang may have nodes of several zones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub span_zones: bool,
    /// The one node that will do; `None` is any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
    /// For the test of a measurement, which never waits: the node of each container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub one_on_each: Vec<NodeName>,
    /// The queue's name or path; `None` is `default`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queue: Option<Arc<str>>,
    /// Whose the allocation is. Allocations without a user count as those of one user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Arc<str>>,
    /// Within a queue, a higher priority is served first.
    pub priority: i32,
    /// The allocation waits in line as if it had this sequence number. That is how a job keeps its
    /// age from one attempt to the next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seniority: Option<u64>,
    /// Nodes that are used only if nothing else fits, since they have failed the job before.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub avoid: Vec<NodeName>,
    /// How long the lease lasts without renewal; `None` is until released.
    pub ttl_seconds: Option<u32>,
    /// How long after its grant the allocation expires, however it is renewed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_run_seconds: Option<u32>,
    /// Whether `max_run_seconds` is the limit of the queue, because the request named none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub run_limit_from_queue: bool,
    /// Whether to join the pending queue when nothing fits now.
    pub wait: bool,
    /// How long the allocation waits for an ideal set before it takes the best there is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_out_seconds: Option<u32>,
    /// Set if an external owner starts the containers.
    #[serde(rename = "pods", default, skip_serializing_if = "Option::is_none")]
    pub external_gang: Option<Box<ExternalGang>>,
}

fn one() -> usize {
    1
}

fn is_one(count: &usize) -> bool {
    *count == 1
}

impl AllocationSpec {
    /// Asks for one container of the cheapest `gpus` GPUs, now, until released.
    pub fn new(gpus: usize) -> Self {
        Self {
            gpus,
            slice: None,
            amounts: Amounts::NONE,
            amounts_from_queue: Amounts::NONE,
            container_charge: None,
            containers: 1,
            policy: Policy::Pack,
            require: None,
            needs: None,
            prefers: None,
            mix_models: false,
            span_zones: false,
            node: None,
            one_on_each: Vec::new(),
            queue: None,
            user: None,
            priority: 0,
            seniority: None,
            avoid: Vec::new(),
            ttl_seconds: None,
            max_run_seconds: None,
            run_limit_from_queue: false,
            wait: false,
            hold_out_seconds: None,
            external_gang: None,
        }
    }

    /// The GPUs of all containers together. A slice counts as one.
    pub fn total_gpus(&self) -> usize {
        self.gpus.saturating_mul(self.containers)
    }

    /// Whether each container takes whole GPUs, and not a slice or none.
    pub fn takes_whole_gpus(&self) -> bool {
        self.gpus > 0 && self.slice.is_none()
    }

    /// What all containers count against their queue, in thousandths of a GPU: their GPUs, or
    /// without any, the GPUs that are as large a share of the cluster as their cores or memory.
    pub fn charge(&self) -> usize {
        match self.container_charge {
            Some(each) => self.containers.saturating_mul(each as usize),
            None => self.total_gpus().saturating_mul(MILLI),
        }
    }

    /// The GPUs of all containers together, in thousandths.
    pub fn milligpus(&self) -> usize {
        if self.gpus == 0 { 0 } else { self.charge() }
    }

    /// The cores and host memory of all containers together.
    pub fn total_amounts(&self) -> Amounts {
        self.amounts.times(self.containers)
    }

    /// The name of the queue, without the path to it.
    pub fn queue_name(&self) -> &str {
        self.queue.as_deref().and_then(|path| path.rsplit('.').next()).unwrap_or(DEFAULT_QUEUE)
    }

    /// Makes a spec that names the default queue equal to one that names none.
    pub fn omit_default_queue(&mut self) {
        self.queue.take_if(|queue| **queue == *DEFAULT_QUEUE);
    }

    /// Makes this the request of an external gang.
    pub fn set_external_gang(&mut self, gang: ExternalGang) {
        self.external_gang = Some(Box::new(gang));
    }

    /// The members of the external gang; none if there is no such gang.
    pub fn members(&self) -> &[Member] {
        match &self.external_gang {
            Some(gang) => &gang.members,
            None => &[],
        }
    }

    /// Whether both specs ask for the same. Their node filters may differ, since a filter changes
    /// while its gang waits. What came from the queue or the cluster was not asked for.
    pub fn repeats(&self, other: &Self) -> bool {
        self.as_asked() == other.as_asked()
    }

    fn as_asked(&self) -> Self {
        let mut spec = self.without_node_filter();
        spec.amounts -= std::mem::take(&mut spec.amounts_from_queue);
        spec.container_charge = None;
        if spec.run_limit_from_queue {
            spec.run_limit_from_queue = false;
            spec.max_run_seconds = None;
        }
        spec
    }

    /// A copy with an empty node filter. A filter can name every node, and matters only while its
    /// gang waits.
    pub(in crate::cluster) fn without_node_filter(&self) -> Self {
        let mut spec = self.clone();
        if let Some(gang) = &mut spec.external_gang {
            gang.node_filter = Arc::default();
        }
        spec
    }

    /// Whether the core can work with the spec at all. Every stored spec must pass this, under
    /// whatever limits it was accepted.
    pub(in crate::cluster) fn is_well_formed(&self) -> bool {
        let gang = self.external_gang.as_ref();
        // The indexes count charges and containers in 32 bits.
        u32::try_from(self.charge()).is_ok_and(|charge| charge > 0)
            && self.takes_whole_gpus() == self.container_charge.is_none()
            && (self.slice.is_none() || self.gpus == 1)
            && gang.is_none_or(|gang| gang.members.len() == self.containers)
    }

    /// Checks a new request against this version's limits.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        self.check_size().map_err(Refusal::Invalid)?;
        self.check_parts().map_err(Refusal::Invalid)?;
        self.check_times().map_err(|problem| Refusal::Invalid(problem.into()))?;
        self.check_members()?;
        if let Some(user) = &self.user {
            check_text("`user`", user)?;
        }
        for conditions in self.needs.iter().chain(&self.prefers) {
            conditions.check()?;
        }
        Ok(())
    }

    fn check_size(&self) -> Result<(), String> {
        let Self { gpus, containers, .. } = *self;
        if gpus > MAX_GPUS || gpus == 0 && self.amounts.is_none() {
            return Err(format!(
                "`gpus` is {gpus}; a container takes 1 to {MAX_GPUS} GPUs, \
                 or 0 with `cpus` or `host_memory_mib`"
            ));
        }
        if !(1..=MAX_CONTAINERS).contains(&containers) {
            return Err(format!(
                "`containers` is {containers}; an allocation takes 1 to {MAX_CONTAINERS}"
            ));
        }
        let total = self.total_gpus();
        if total > MAX_ALLOCATION_GPUS {
            return Err(format!(
                "{total} GPUs are over an allocation's limit of {MAX_ALLOCATION_GPUS}"
            ));
        }
        Ok(())
    }

    /// Checks the amounts and the slice.
    fn check_parts(&self) -> Result<(), String> {
        self.amounts.check()?;
        if self.external_gang.is_some() && (self.slice.is_some() || !self.amounts.is_none()) {
            return Err("a gang of pods books only whole GPUs; ask for the rest in the pods".into());
        }
        let needs_nvlink = self.needs.as_ref().is_some_and(|it| it.level == Some(Level::Nvlink));
        if !self.takes_whole_gpus() && (self.require.is_some() || needs_nvlink) {
            return Err("links can be required only between whole GPUs; drop the condition".into());
        }
        let field = match &self.slice {
            None => return Ok(()),
            Some(Slice::Thousandths(1..=999)) => "gpu_fraction",
            Some(Slice::Thousandths(_)) => {
                return Err("`gpu_fraction` must be over 0 and under 1".into());
            }
            Some(Slice::MemoryMib(0)) => {
                return Err("`gpu_memory_mib` is 0; give at least 1".into());
            }
            Some(Slice::MemoryMib(_)) => "gpu_memory_mib",
            Some(Slice::Mig(profile)) => {
                MigInstance::check_profile(profile)?;
                "mig"
            }
        };
        if self.gpus != 1 {
            return Err(format!(
                "`{field}` is a part of one GPU, and `gpus` is {}; \
                 set `gpus` to 1, and `containers` for several parts",
                self.gpus
            ));
        }
        Ok(())
    }

    fn check_times(&self) -> Result<(), &'static str> {
        if self.ttl_seconds == Some(0) {
            return Err(
                "`ttl_seconds` is 0; give at least 1, or leave it out for a lease without end",
            );
        }
        if self.max_run_seconds == Some(0) {
            return Err("`max_run_seconds` is 0; give at least 1, or leave it out for no limit");
        }
        if self.hold_out_seconds.is_some_and(|seconds| seconds > 0) && !self.wait {
            return Err(
                "only a request that waits can hold out; add `wait`, or drop `hold_out_seconds`",
            );
        }
        Ok(())
    }

    fn check_members(&self) -> Result<(), Refusal> {
        let Some(gang) = &self.external_gang else { return Ok(()) };
        if gang.members.len() != self.containers {
            return Err(Refusal::wrong_member_count());
        }
        for member in &gang.members {
            check_tenant_name(&member.name)?;
            check_tenant_uid(&member.uid)?;
        }
        Ok(())
    }
}
