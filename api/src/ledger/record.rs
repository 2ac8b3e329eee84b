//! What each of the core's events means for the store, the journal and those who wait.
//!
//! An event is recorded just before it is applied, so the cluster still has what it replaces.

use tightknit_client as wire;
use tightknit_scheduler::cluster::{Allocation, AllocationId, Event, Health, NodeName, State};

use super::{Credentials, Ledger, Topic, tenancy, tenure};
use crate::store::{AllocationRecord, Change};

impl Ledger {
    pub(super) fn record(&mut self, event: &Event) {
        match event {
            Event::Node(name, topology) => {
                let kind = if topology.is_simulated() { "simulated GPUs" } else { "GPUs" };
                self.note_on_node(
                    "node_registered",
                    name,
                    Some(format!("{} {kind}", topology.gpu_count())),
                );
                self.uncommitted.push(Change::node(name, Some(topology)));
            }
            Event::NodeSettings(name, settings) => {
                self.note_on_node(
                    "node_changed",
                    name,
                    Some(format!("{:?}", settings.admission).to_lowercase()),
                );
                self.uncommitted.push(Change::node_settings(name, Some(settings)));
            }
            Event::Health(name, health) => self.record_health(name, health),
            Event::NodeRemoved(name) => {
                self.record_tenants(name, &Health::default());
                self.note_on_node("node_removed", name, None);
                self.watchers.wake(&Topic::Node(name.clone()));
                self.uncommitted.extend([
                    Change::node(name, None),
                    Change::node_settings(name, None),
                    Change::node_health(name, None),
                ]);
            }
            Event::Domains(domains) => {
                self.note("domains_replaced");
                self.uncommitted.push(Change::domains(domains.as_deref()));
            }
            Event::Queues(queues) => {
                self.note("queues_replaced");
                self.uncommitted.push(Change::queues(queues));
            }
            Event::Allocation(allocation) => self.record_allocation(allocation),
            Event::Forgotten(id) => {
                self.forget(id);
                self.uncommitted.push(Change::allocation(id, None));
            }
            _ => {}
        }
    }

    fn record_allocation(&mut self, allocation: &Allocation) {
        let (Allocation { id, state, .. }, before) =
            (allocation, self.cluster.allocation(&allocation.id));
        let Credentials { secret, idempotency_key } = &self.credentials[id];
        let record = AllocationRecord {
            allocation: allocation.clone(),
            secret: secret.clone(),
            idempotency_key: idempotency_key.clone(),
        };
        self.uncommitted.push(Change::allocation(id, Some(&record)));

        let is_new_state = before.is_none_or(|before| before.state != *state);
        if !is_new_state && *state == State::Queued {
            return;
        }
        let has_moved = !is_new_state
            && before.is_some_and(|before| before.containers != allocation.containers);
        let tenure = match state {
            State::Granted if is_new_state => tenure(allocation, None),
            _ if has_moved => tenure(allocation, None),
            State::Released => before.and_then(|before| tenure(before, allocation.released_ms)),
            _ => None,
        };
        if let Some((granted, grounds)) = allocation
            .granted_ms
            .zip(allocation.grounds.as_ref())
            .filter(|_| is_new_state && *state == State::Granted)
        {
            self.metrics.wait_seconds.observe(
                granted.saturating_sub(allocation.submitted_ms.unwrap_or(granted)) as f64 / 1000.0,
            );
            self.metrics.worse_than_ideal.inc_by((grounds.cost > grounds.ideal_cost).into());
        }
        let kind = match (is_new_state, &allocation.notice) {
            (true, _) => state.to_string(),
            _ if has_moved => "moved".into(),
            (false, Some(_)) => "notice".into(),
            (false, None) => "notice_withdrawn".into(),
        };
        let detail = self.cluster.ending_of(allocation, self.now);
        self.note_on_allocation(&kind, id, detail).tenure = tenure;
        if *state != State::Granted {
            self.cliques.remove(id, &mut self.uncommitted);
            self.end_launch(id, *state == State::Released);
        }
    }

    fn record_tenants(&mut self, name: &NodeName, health: &Health) {
        let Some(node) = self.cluster.node(name) else { return };
        let (before, now_ms) = (node.health, self.now.as_millis() as u64);
        let only_in = |one: &Health, other: &Health, kind, until_ms| {
            let own = one
                .tenants
                .iter()
                .filter(|&(name, tenant)| other.tenants.get(name) != Some(tenant));
            Vec::from_iter(own.map(|(name, tenant)| (kind, tenancy(&node, name, tenant, until_ms))))
        };
        let changes = [
            only_in(before, health, "tenant_left", Some(now_ms)),
            only_in(health, before, "tenant_came", None),
        ];
        if before.owner != health.owner {
            self.note_on_node("node_changed", name, Some(format!("owned by {}", health.owner)));
        }
        for (kind, tenure) in changes.into_iter().flatten() {
            let event = self.note_on_node(kind, name, Some(tenure.allocation.clone()));
            event.tenure = Some(tenure);
        }
    }

    fn record_health(&mut self, name: &NodeName, health: &Health) {
        self.record_tenants(name, health);
        self.uncommitted.push(Change::node_health(name, Some(health)));
        self.watchers.wake(&Topic::Node(name.clone()));
        let Some(node) = self.cluster.node(name) else { return };
        let before = node.health;
        let found = health.faults.iter().filter(|(gpu, _)| !before.faults.contains_key(gpu));
        let found = found
            .map(|(&gpu, reason)| ("gpu_faulty", Some(gpu), Some(format!("GPU {gpu}: {reason}"))));
        let mended = before.faults.keys().filter(|gpu| !health.faults.contains_key(gpu));
        let mended = mended.map(|&gpu| ("gpu_healthy", Some(gpu), Some(format!("GPU {gpu}"))));
        let is_heard = |health: &Health| health.agent.is_some() && !health.silent;
        let agent = (is_heard(before) != is_heard(health)).then_some((
            if is_heard(health) { "agent_reporting" } else { "agent_silent" },
            None,
            None,
        ));
        let with_holders = |(kind, gpu, detail): (&'static str, Option<usize>, Option<String>)| {
            let hit =
                node.holders.iter().filter(|(_, gpus)| gpu.is_none_or(|gpu| gpus.contains(gpu)));
            (kind, detail, Vec::from_iter(hit.map(|&(id, _)| id.clone())))
        };
        for (kind, detail, holders) in
            Vec::from_iter(found.chain(mended).chain(agent).map(with_holders))
        {
            for id in holders {
                match kind {
                    "gpu_faulty" => {
                        self.note_on_allocation("fault", &id, detail.clone()).node =
                            Some(name.to_string())
                    }
                    _ => self.watchers.wake(&Topic::Allocation(id)),
                }
            }
            self.note_on_node(kind, name, detail);
        }
    }

    fn note(&mut self, kind: &str) -> &mut wire::Event {
        self.journal.add(kind, self.now, &self.context)
    }

    fn note_on_node(
        &mut self,
        kind: &str,
        name: &NodeName,
        detail: Option<String>,
    ) -> &mut wire::Event {
        let event = self.note(kind);
        (event.node, event.detail) = (Some(name.to_string()), detail);
        event
    }

    pub(super) fn note_on_allocation(
        &mut self,
        kind: &str,
        id: &AllocationId,
        detail: Option<String>,
    ) -> &mut wire::Event {
        self.watchers.wake(&Topic::Allocation(id.clone()));
        let event = self.note(kind);
        (event.allocation, event.detail) = (Some(id.to_string()), detail);
        event
    }
}
