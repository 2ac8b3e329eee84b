//! The service's state in memory: the scheduler's core, and what only the service knows.
//!
//! Every change also queues its record, which the writer commits before anyone hears of it.

mod cliques;
mod journal;
mod launches;
mod record;
mod watchers;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client::JoinRequest;
use tightknit_collectives::Rendezvous;
use tightknit_scheduler::cluster::{
    Allocation, AllocationId, Cluster, Command, Demand, Event, Queues, Refusal, State,
};
use tightknit_topology::{Domains, Weights};

use crate::grant;
use crate::http::Context;
use crate::metrics::Metrics;
use crate::problem::Problem;
use crate::store::{AllocationRecord, Change, Snapshot, StoreError};
use cliques::{Cliques, Joined};
use journal::Journal;
pub(crate) use journal::{events_in, tenancy, tenure};
use launches::Launches;
pub(crate) use watchers::Topic;
use watchers::Watchers;

pub(crate) struct Ledger {
    pub cluster: Cluster,
    credentials: HashMap<AllocationId, Credentials>,
    by_idempotency_key: HashMap<Arc<str>, AllocationId>,
    cliques: Cliques,
    launches: Launches,
    pub journal: Journal,
    pub watchers: Watchers,
    uncommitted: Vec<Change>,
    metrics: Arc<Metrics>,
    /// The time at which the current call is decided, and the request that it is for.
    pub now: Duration,
    pub context: Context,
}

pub(crate) struct Credentials {
    pub secret: String,
    pub idempotency_key: Option<Arc<str>>,
}

/// What replaces the stored settings.
pub(crate) struct Settings {
    pub queues: Option<Queues>,
    pub domains: Option<Domains>,
}

impl Ledger {
    pub fn recover(
        snapshot: Snapshot,
        weights: Option<Weights>,
        journal_bytes: usize,
        metrics: Arc<Metrics>,
        now: Duration,
    ) -> Result<Self, StoreError> {
        let mut ledger = Self {
            cluster: Cluster::new(weights),
            credentials: HashMap::new(),
            by_idempotency_key: HashMap::new(),
            cliques: Cliques::default(),
            launches: Launches::recover(snapshot.launches),
            journal: Journal::recover(snapshot.journal, journal_bytes),
            watchers: Watchers::default(),
            uncommitted: Vec::new(),
            metrics,
            now,
            context: Context::default(),
        };
        let settings = (snapshot.queues.into_iter().map(|queues| Event::Queues(Arc::new(queues))))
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
            )
            .chain(
                snapshot.node_health.into_iter().map(|(name, health)| Event::Health(name, health)),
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
        ledger.resume(now);
        Ok(ledger)
    }

    /// Starts leases, notices and agents' deadlines afresh, after a time in which nobody could be heard.
    pub fn resume(&mut self, now: Duration) {
        (self.now, self.context) = (now, Context::default());
        self.execute(Command::Resume).expect("resuming is never refused");
    }

    /// Moves the clock on to `now`, and expires the leases that were due at `heard_until`. A
    /// renewal that came later than that may still be waiting for its turn.
    pub fn handle_time(&mut self, heard_until: Duration, now: Duration) {
        if self.cluster.poll_deadline().is_some_and(|due| due <= heard_until) {
            (self.now, self.context) = (heard_until, Context::default());
            self.execute(Command::Tick).expect("a tick is never refused");
        }
        self.now = now;
    }

    pub fn uncommitted_changes(&self) -> usize {
        self.uncommitted.len()
    }

    /// The records that must be committed before any reply is sent.
    pub fn poll_changes(&mut self) -> Vec<Change> {
        if self.journal.seal(&mut self.uncommitted) {
            self.watchers.wake(&Topic::Events);
        }
        std::mem::take(&mut self.uncommitted)
    }

    /// Logs and counts what has been committed.
    pub fn announce(&mut self) {
        self.journal.announce(&self.metrics);
    }

    pub fn execute(&mut self, command: Command) -> Result<(), Refusal> {
        let mut events = self.cluster.decide(command, self.now)?;
        loop {
            for event in events {
                self.record(&event);
                self.cluster.apply(event);
            }
            events = self.cluster.decide(Command::Serve, self.now)?;
            if events.is_empty() {
                return Ok(());
            }
        }
    }

    /// If either setting is refused, both stay.
    pub fn configure(&mut self, Settings { queues, domains }: Settings) -> Result<(), Refusal> {
        let queues = queues.map(|queues| Command::SetQueues(Arc::new(queues)));
        let commands = Vec::from_iter(
            queues
                .into_iter()
                .chain(domains.map(|domains| Command::SetDomains(Some(Arc::new(domains))))),
        );
        commands
            .iter()
            .try_for_each(|command| self.cluster.decide(command.clone(), self.now).map(drop))?;
        commands.into_iter().try_for_each(|command| self.execute(command))
    }

    /// Makes an allocation, or finds the one that an earlier request with the same key made.
    pub fn allocate(
        &mut self,
        demand: Demand,
        credentials: Credentials,
    ) -> Result<AllocationId, Problem> {
        if let Some(earlier) =
            credentials.idempotency_key.as_ref().and_then(|key| self.by_idempotency_key.get(key))
        {
            let same = self
                .cluster
                .allocation(earlier)
                .is_some_and(|allocation| allocation.demand.repeats(&demand));
            return if same { Ok(earlier.clone()) } else { Err(Problem::key_reused()) };
        }
        let id = self.unused_id();
        self.remember(&id, credentials);
        self.execute(Command::Allocate(id.clone(), demand)).inspect_err(|_| self.forget(&id))?;
        Ok(id)
    }

    /// Ids begin with the time, so that one batch's records share a few pages of the store.
    fn unused_id(&self) -> AllocationId {
        let any = || {
            AllocationId::from(format!(
                "{:08x}{:08x}",
                (self.now.as_millis() >> 6) as u32,
                fastrand::u32(..)
            ))
        };
        std::iter::repeat_with(any)
            .find(|id| !self.credentials.contains_key(id))
            .expect("it never ends")
    }

    pub fn allocation(&self, id: &AllocationId) -> Result<&Allocation, Refusal> {
        self.cluster.allocation(id).ok_or(Refusal::UnknownAllocation)
    }

    pub fn secret(&self, allocation: &Allocation) -> &str {
        &self.credentials[&allocation.id].secret
    }

    /// Takes a rank's request to join an allocation's clique.
    pub fn join(&mut self, id: &AllocationId, request: JoinRequest) -> Result<Joined, Problem> {
        let allocation = self.cluster.allocation(id).ok_or(Refusal::UnknownAllocation)?;
        if allocation.state != State::Granted {
            return Err(Problem::not_granted(allocation.state));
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
}
