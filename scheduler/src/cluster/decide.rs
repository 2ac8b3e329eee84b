//! From a command to its events.

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::{Domains, Topology};

use super::allocation::millis;
use super::apply::by_node;
use super::grant::lease;
use super::placing::{Ask, Basis, MAX_DOMAIN_DEPTH, domain_depth};
use super::queues::Shares;
use super::serving::{Job, Limits};

use super::{
    Allocation, AllocationId, AllocationSpec, Cause, Cluster, Command, Event, Health,
    NodeAdmission, NodeName, NodeSettings, Notice, Queues, Refusal, State,
};

pub(crate) const MAX_NODES: usize = 200_000;
pub(crate) const MAX_MODELS: usize = 256;
pub(super) const MAX_WAITING: usize = 100_000;

type Decision = Result<Vec<Event>, Refusal>;

impl Cluster {
    /// Decides and applies a command, then serves those who wait. `observe` sees each event just
    /// before it is applied.
    pub fn handle(
        &mut self,
        command: Command,
        now: Duration,
        mut observe: impl FnMut(&Self, &Event),
    ) -> Result<(), Refusal> {
        let mut events = self.decide(command, now)?;
        loop {
            for event in events {
                observe(self, &event);
                self.apply(event);
            }
            events = self.serve(now);
            if events.is_empty() {
                return Ok(());
            }
        }
    }

    /// What a command leads to at time `now`. No events means that there was nothing to do.
    /// Deciding [`Command::Allocate`] without applying its events is a dry run.
    pub fn decide(&self, command: Command, now: Duration) -> Decision {
        let known = |id| self.allocation(id).ok_or(Refusal::UnknownAllocation);
        match command {
            Command::Register(name, topology) => self.register(name, topology),
            Command::RegisterByAgent(name, topology) => {
                let unheard =
                    (!self.has_node(&name)).then(|| Event::Health(name.clone(), Health::unheard()));
                Ok(self.register(name, topology)?.into_iter().chain(unheard).collect())
            }
            Command::Configure(name, settings) => self.configure(name, settings, now),
            Command::Remove(node) => {
                match self.inventory.get(&node).ok_or(Refusal::UnknownNode)?.holders.first() {
                    Some(holder) => Err(Refusal::NodeInUse { node, allocation: holder.id.clone() }),
                    None => Ok(vec![Event::NodeRemoved(node)]),
                }
            }
            Command::SetDomains(domains) => self.replace_domains(domains),
            Command::SetQueues(queues) => self.replace_queues(queues),
            Command::Allocate(id, demand) => self.allocate(id, demand, now),
            Command::SetNodeFilter(id, rooms) => self.set_rooms(&id, rooms),
            Command::Renew(ref id) => match known(id)? {
                allocation if allocation.state == State::Granted => {
                    Ok(Vec::from_iter(lease(allocation, now)))
                }
                allocation => Err(Refusal::NotGranted(id.clone(), allocation.state)),
            },
            Command::Release(ref id) => {
                let live =
                    Some(known(id)?).filter(|allocation| allocation.state != State::Released);
                Ok(self
                    .hold_back_gpus_of(live)
                    .chain(self.released_and_forgotten(live, now))
                    .collect())
            }
            Command::Report(name, report) => self.take_report(name, report, now),
            Command::Confirm(name) => self.confirm(&name, true, now),
            Command::ForgetAgent(name) => self.confirm(&name, false, now),
            Command::Tick => Ok(self.tick(now)),
            Command::Resume => Ok(self.resume(now)),
            Command::Serve => Ok(self.serve(now)),
        }
    }

    fn register(&self, name: NodeName, topology: Arc<Topology>) -> Decision {
        let old = self.inventory.get(&name);
        match old {
            Some(old) if old.topology == topology => return Ok(Vec::new()),
            None if self.inventory.by_name().len() >= MAX_NODES => {
                return Err(Refusal::TooManyNodes);
            }
            _ if self.inventory.models_with(&topology) > MAX_MODELS => {
                return Err(Refusal::TooManyModels);
            }
            _ => {}
        }
        for uuid in topology.gpus().filter_map(|gpu| gpu.uuid.as_ref()) {
            if let Some(other) = self.inventory.with_uuid(uuid).filter(|other| other.name != name) {
                return Err(Refusal::UuidTaken { uuid: uuid.clone(), node: other.name.clone() });
            }
        }
        let stays =
            |&gpu: &usize| match (old.and_then(|old| old.topology.gpu(gpu)), topology.gpu(gpu)) {
                // A GPU that the driver has lost cannot tell its UUID.
                (Some(_), Some(after)) if after.uuid.is_none() && after.withheld.is_some() => true,
                (Some(before), Some(after)) => before.uuid.is_none() || before.uuid == after.uuid,
                _ => false,
            };
        match old.and_then(|old| old.held.iter().find(|gpu| !stays(gpu))) {
            Some(gpu) => Err(Refusal::GpuInUse { node: name, gpu }),
            None => Ok(vec![Event::Node(name, topology)]),
        }
    }

    /// Draining gives notice to the node's allocations, and stopping it withdraws that.
    fn configure(&self, name: NodeName, settings: NodeSettings, now: Duration) -> Decision {
        settings.check()?;
        let node = self.inventory.get(&name).ok_or(Refusal::UnknownNode)?;
        if node.settings == settings {
            return Ok(Vec::new());
        }
        let review = |allocation: &Allocation| {
            let old = allocation.notice.as_deref();
            let drains = by_node(allocation.held()).filter_map(|(other, _)| {
                let own =
                    if *other == name { &settings } else { &self.inventory.get(other)?.settings };
                let NodeAdmission::Draining(grace_seconds) = own.admission else { return None };
                // A notice does not say which node it is for, but has that node's grace.
                let running = old
                    .filter(|old| old.cause == Cause::Drain && old.grace_seconds == grace_seconds);
                Some(
                    running
                        .cloned()
                        .unwrap_or_else(|| Notice::new(Cause::Drain, grace_seconds, now)),
                )
            });
            let preemption = old.filter(|old| old.cause != Cause::Drain);
            let notice = match (drains.min_by_key(|notice| notice.due_ms), preemption) {
                (Some(drain), Some(old)) if old.due_ms < drain.due_ms => {
                    Some(Notice { cause: Cause::Drain, ..old.clone() })
                }
                (drain, old) => drain.or(old.cloned()),
            };
            (allocation.state == State::Granted && notice.as_ref() != old)
                .then(|| Event::Allocation(allocation.with_notice(notice)))
        };
        let notices =
            node.holders.iter().filter_map(|holder| review(&self.allocations[&holder.id]));
        Ok([Event::NodeSettings(name.clone(), settings.clone())]
            .into_iter()
            .chain(notices)
            .collect())
    }

    fn replace_domains(&self, domains: Option<Arc<Domains>>) -> Decision {
        if domains.as_ref().is_some_and(|domains| domain_depth(domains) > MAX_DOMAIN_DEPTH) {
            return Err(Refusal::Invalid(format!(
                "the domains nest over {MAX_DOMAIN_DEPTH} deep, which is the limit"
            )));
        }
        Ok(Vec::from_iter((self.domains() != domains.as_ref()).then_some(Event::Domains(domains))))
    }

    fn replace_queues(&self, queues: Arc<Queues>) -> Decision {
        if self.shares.settings == queues {
            return Ok(Vec::new());
        }
        let shares = Shares::new(Arc::clone(&queues), 0);
        match self.live_from(0).find(|allocation| shares.find(&allocation.demand).is_none()) {
            Some(Allocation { id, demand, .. }) => {
                let queue = self.shares[self.shares.id_of(demand)].status.name.to_string();
                Err(Refusal::QueueInUse { queue, allocation: id.clone() })
            }
            None => Ok(vec![Event::Queues(queues)]),
        }
    }

    /// All who wait have been served as far as they can be, so a newcomer passes none who could go.
    fn allocate(&self, id: AllocationId, demand: AllocationSpec, now: Duration) -> Decision {
        demand.check()?;
        self.shares.resolve(&demand)?;
        if demand.node.as_ref().is_some_and(|node| !self.has_node(node)) {
            return Err(Refusal::UnknownNode);
        } else if self.allocations.contains_key(&id) {
            return Err(Refusal::IdTaken(id));
        }
        let queued = Allocation {
            id,
            sequence: self.last_sequence + 1,
            demand,
            state: State::Queued,
            containers: Vec::new(),
            release_sequence: None,
            submitted_ms: Some(millis(now)),
            granted_ms: None,
            released_ms: None,
            ended_as: None,
            grounds: None,
            notice: None,
        };
        let (job, limits) = (Job::of(&queued, &self.shares), Limits::new(self));
        let backfills = job.max_run_seconds.is_some() && job.ends_within(self.backfill_window(now));
        let is_within_limits = limits.check(&job, backfills).is_ok();
        let basis = self.basis_for(&job, self.holder().as_ref(), backfills);
        if let Some(events) = is_within_limits.then(|| self.grant(&queued, basis, now)).flatten() {
            return Ok(events);
        }
        if !queued.demand.wait {
            let mut reason = self.obstacle(&queued, now);
            // Busy GPUs would hide a lack that outlasts them.
            if let Some(lack) = self.lasting_lack(&Ask::of(&queued.demand), Basis::Empty)
                && !reason.replace(" free GPUs", " GPUs").contains(&lack)
            {
                reason =
                    format!("{reason}; waiting would not help: even with every GPU free, {lack}");
            }
            Err(if is_within_limits { Refusal::NoFit(reason) } else { Refusal::OverLimit(reason) })
        } else if let Some(reason) =
            self.never_fits(&Ask::of(&queued.demand), Basis::Empty).or_else(|| limits.never(&job))
        {
            Err(Refusal::NeverFits(reason))
        } else if self.line.len() >= MAX_WAITING {
            Err(Refusal::TooManyWaiting)
        } else {
            Ok(vec![Event::Allocation(queued)])
        }
    }
}
