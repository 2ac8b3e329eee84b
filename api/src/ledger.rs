//! The service's state in memory: the scheduler's core, plus secrets, keys and cliques.
//!
//! Every change also queues its record, which the writer commits before anyone hears of it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::JoinRequest;
use tightknit_collectives::Rendezvous;
use tightknit_scheduler::cluster::{
    Allocation, AllocationId, Cluster, Command, Demand, Event, Refusal, State,
};
use tightknit_topology::Weights;

use crate::cliques::{Cliques, Joined};
use crate::grant;
use crate::problem::Problem;
use crate::store::{AllocationRecord, Change, Snapshot, StoreError};

pub(crate) struct Ledger {
    pub cluster: Cluster,
    credentials: HashMap<AllocationId, Credentials>,
    by_idempotency_key: HashMap<String, AllocationId>,
    cliques: Cliques,
    uncommitted: Vec<Change>,
    /// The time at which the current call is decided.
    pub now: Duration,
}

#[derive(Clone)]
pub(crate) struct Credentials {
    pub secret: String,
    pub idempotency_key: Option<String>,
}

impl Ledger {
    pub fn recover(
        snapshot: Snapshot,
        weights: Option<Weights>,
        now: Duration,
    ) -> Result<Self, StoreError> {
        let mut ledger = Self {
            cluster: Cluster::new(weights),
            credentials: HashMap::new(),
            by_idempotency_key: HashMap::new(),
            cliques: Cliques::default(),
            uncommitted: Vec::new(),
            now,
        };
        let settings = snapshot
            .queues
            .map(|queues| Event::Queues(Arc::new(queues)))
            .into_iter()
            .chain([Event::Domains(snapshot.domains.map(Arc::new))])
            .chain(
                snapshot
                    .nodes
                    .into_iter()
                    .map(|(name, topology)| Event::Node(name, Arc::new(topology))),
            )
            .chain(
                snapshot
                    .node_settings
                    .into_iter()
                    .map(|(name, settings)| Event::NodeSettings(name, settings)),
            );
        settings.for_each(|event| ledger.cluster.apply(event));
        for AllocationRecord { allocation, secret, idempotency_key } in snapshot.allocations {
            ledger.remember(&allocation.id, Credentials { secret, idempotency_key });
            ledger.cluster.apply(Event::Allocation(allocation));
        }
        ledger.cluster.check().map_err(|broken| StoreError::Damaged(broken.to_string()))?;
        for (id, latest) in snapshot.cliques {
            let allocation = ledger.cluster.allocation(&id);
            let allocation = allocation
                .ok_or_else(|| StoreError::Damaged(format!("clique {id} has no allocation")))?;
            let secret = ledger.secret(allocation).to_owned();
            ledger
                .cliques
                .recover(id, Rendezvous::new(grant::clique_size(allocation), secret, Some(latest)));
        }
        for (name, record) in snapshot.named_cliques {
            ledger.cliques.recover_named(name, record, now);
        }
        ledger.execute(Command::Resume).expect("resuming is never refused");
        Ok(ledger)
    }

    /// Moves the clock on to `now`, and expires the leases that were due at `heard_until`. A
    /// renewal that came later than that may still be waiting for its turn.
    pub fn handle_time(&mut self, heard_until: Duration, now: Duration) {
        if self.cluster.poll_deadline().is_some_and(|due| due <= heard_until) {
            self.now = heard_until;
            self.execute(Command::Tick).expect("a tick is never refused");
        }
        self.now = now;
    }

    /// The records that must be committed before any reply is sent.
    pub fn poll_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.uncommitted)
    }

    pub fn execute(&mut self, command: Command) -> Result<(), Refusal> {
        let mut events = Vec::new();
        self.cluster.handle(command, self.now, |event| events.push(event.clone()))?;
        events.into_iter().for_each(|event| self.record(event));
        Ok(())
    }

    /// Makes an allocation, or finds the one that an earlier request with the same key made.
    pub fn allocate(
        &mut self,
        id: AllocationId,
        demand: Demand,
        credentials: Credentials,
    ) -> Result<AllocationId, Problem> {
        if let Some(earlier) =
            credentials.idempotency_key.as_ref().and_then(|key| self.by_idempotency_key.get(key))
        {
            let same = self
                .cluster
                .allocation(earlier)
                .is_some_and(|allocation| allocation.demand == demand);
            return if same { Ok(earlier.clone()) } else { Err(Problem::key_reused()) };
        }
        if self.credentials.contains_key(&id) {
            return Err(Refusal::IdTaken(id).into());
        }
        self.remember(&id, credentials);
        self.execute(Command::Allocate(id.clone(), demand)).inspect_err(|_| self.forget(&id))?;
        Ok(id)
    }

    pub fn secret(&self, allocation: &Allocation) -> &str {
        &self.credentials[&allocation.id].secret
    }

    /// Takes a rank's request to join an allocation's clique.
    pub fn join(&mut self, id: &AllocationId, request: JoinRequest) -> Result<Joined, Problem> {
        let allocation = self.cluster.allocation(id).ok_or(Refusal::UnknownAllocation)?;
        if allocation.state != State::Granted {
            return Err(Problem::no_clique(allocation.state));
        }
        let found = || {
            Rendezvous::new(
                grant::clique_size(allocation),
                self.credentials[id].secret.clone(),
                None,
            )
        };
        self.cliques.join(id, found, request, self.now, &mut self.uncommitted)
    }

    pub fn join_named(&mut self, name: String, request: JoinRequest) -> Result<Joined, Problem> {
        self.cliques.join_named(name, request, self.now, &mut self.uncommitted)
    }

    fn remember(&mut self, id: &AllocationId, credentials: Credentials) {
        self.by_idempotency_key
            .extend(credentials.idempotency_key.clone().map(|key| (key, id.clone())));
        self.credentials.insert(id.clone(), credentials);
    }

    fn forget(&mut self, id: &AllocationId) {
        if let Some(key) =
            self.credentials.remove(id).and_then(|credentials| credentials.idempotency_key)
        {
            self.by_idempotency_key.remove(&key);
        }
    }

    fn record(&mut self, event: Event) {
        match &event {
            Event::Node(name, topology) => {
                tracing::info!(node = %name, gpus = topology.gpu_count(), simulated = topology.is_simulated(), "node registered");
                self.uncommitted.push(Change::node(name, topology));
            }
            Event::NodeSettings(name, settings) => {
                tracing::info!(node = %name, admission = ?settings.admission, "node changed");
                self.uncommitted.push(Change::node_settings(name, Some(settings)));
            }
            Event::Domains(domains) => {
                tracing::info!("domains replaced");
                self.uncommitted.push(Change::domains(domains.as_deref()));
            }
            Event::Queues(queues) => {
                tracing::info!("queues replaced");
                self.uncommitted.push(Change::queues(queues));
            }
            Event::NodeRemoved(name) => {
                tracing::info!(node = %name, "node removed");
                self.uncommitted
                    .extend([Change::node_removed(name), Change::node_settings(name, None)]);
            }
            Event::Allocation(allocation) => {
                log(allocation);
                let Credentials { secret, idempotency_key } =
                    self.credentials[&allocation.id].clone();
                let record =
                    AllocationRecord { allocation: allocation.clone(), secret, idempotency_key };
                self.uncommitted.push(Change::allocation(&record));
                if allocation.state != State::Granted {
                    self.cliques.remove(&allocation.id, &mut self.uncommitted);
                }
            }
            Event::Forgotten(id) => {
                self.forget(id);
                self.uncommitted.push(Change::allocation_removed(id));
            }
            _ => {}
        }
    }
}

fn log(Allocation { id, state, containers, notice, .. }: &Allocation) {
    let notice = notice.as_ref().map(|notice| tracing::field::debug(&notice.cause));
    match containers.first() {
        Some(first) => {
            tracing::info!(%id, ?state, node = %first.node, gpus = %first.gpus, containers = containers.len(), notice, "allocation")
        }
        None => tracing::info!(%id, ?state, "allocation"),
    }
}
