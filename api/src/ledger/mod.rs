//! The service's state in memory: the scheduler's core, and what only the service knows.
//!
//! Every change also puts its records in the outbox. The writer commits them before any caller
//! hears of the change.
//!
//! The maps that grow with the cluster are trees, because a large hash table holds up the writer
//! whenever it rehashes.

mod cliques;
mod job_commands;
mod job_recorder;
mod jobs;
mod journal;
mod keys;
mod launches;
mod measuring;
mod outbox;
mod output;
mod recorder;
mod short_ids;
mod tails;
mod time;
mod watchers;
mod work;
mod yielding;

use std::sync::Arc;
use std::time::Duration;

use tightknit_client::shared::EventKind;
use tightknit_client::{JoinRequest, Launch, Output, Outputs, Taken};
use tightknit_collectives::Rendezvous;
use tightknit_scheduler::cluster::{
    Allocation, AllocationId, AllocationSpec, Cluster, Command, Event, NodeName, NodeStatus,
    Queues, Refusal, State,
};
use tightknit_scheduler::jobs::{JobCommand, JobRefusal, Jobs};
use tightknit_topology::Domains;

use crate::context::RequestContext;
use crate::convert::allocation::clique_size;
use crate::metrics::Metrics;
use crate::problem::Problem;
use crate::store::{AllocationRecord, Change, StoreError, StoredState};
use crate::usage::UsageBook;
use cliques::{Cliques, Joined};
use job_commands::JobCommands;
use journal::Journal;
pub(crate) use journal::read_segment;
use keys::KeyIndex;
pub(crate) use keys::{AllocationKeys, is_allocation_id};
use launches::Launches;
use measuring::Measuring;
use outbox::{Outbox, Stamp};
use recorder::Recorder;
pub(crate) use short_ids::{is_short_id, short_id};
use tails::Tails;
pub(crate) use watchers::{Topic, Wakeup};
pub(crate) use work::WorkQuery;
use yielding::Tests;

pub(crate) struct Ledger {
    /// The core. Change it only through [`Self::execute`], or the change is not stored.
    pub cluster: Cluster,
    /// The jobs above the core. Change them only through [`Self::handle`].
    pub jobs: Jobs,
    /// The time at which the current call is decided, since 1970.
    pub now: Duration,
    /// The request that the current call is for.
    pub context: RequestContext,
    /// The time in the store's clock record; zero if it has none.
    stored_alive: Duration,
    keys: KeyIndex,
    cliques: Cliques,
    launches: Launches,
    job_commands: JobCommands,
    tails: Tails,
    tests: Tests,
    outbox: Outbox,
    usage: UsageBook,
    metrics: Arc<Metrics>,
}

/// Queues and domains that replace the stored ones. `None` leaves a setting as it is.
pub(crate) struct ClusterSettings {
    pub queues: Option<Queues>,
    pub domains: Option<Domains>,
}

impl ClusterSettings {
    pub fn is_empty(&self) -> bool {
        self.queues.is_none() && self.domains.is_none()
    }
}

/// Recovery and commits: what the writer calls.
impl Ledger {
    /// Rebuilds the state from what is stored, in an empty `cluster`. Nothing is decided again, and no lease runs until
    /// [`Self::resume`].
    pub fn recover(
        stored: StoredState,
        mut cluster: Cluster,
        journal_bytes: usize,
        metrics: Arc<Metrics>,
        now: Duration,
    ) -> Result<Self, StoreError> {
        if let Some(queues) = stored.queues {
            cluster.apply(Event::Queues(Arc::new(queues)));
        }
        // The allocations, which come later, add what they have used since these records.
        for (queue, usage) in stored.queue_usage {
            cluster.apply(Event::RecentUsage(queue.into(), Some(Arc::new(usage))));
        }
        cluster.apply(Event::Domains(stored.domains.map(Arc::new)));
        for (name, topology) in stored.nodes {
            cluster.apply(Event::Node(name, Arc::new(topology)));
        }
        for (name, settings) in stored.node_settings {
            cluster.apply(Event::NodeSettings(name, settings));
        }
        for (name, health) in stored.node_health {
            cluster.apply(Event::Health(name, health));
        }
        for (name, measurement) in stored.node_measurements {
            cluster.apply(Event::Measurement(name, Arc::new(measurement)));
        }
        let mut keys = KeyIndex::default();
        for AllocationRecord { allocation, secret, idempotency_key } in stored.allocations {
            keys.insert(allocation.id.clone(), AllocationKeys { secret, idempotency_key });
            cluster.apply(Event::Allocation(allocation));
        }
        cluster.check().map_err(|broken| StoreError::Damaged(broken.to_string()))?;

        let mut cliques = Cliques::default();
        for (id, latest) in stored.cliques {
            let Some(allocation) = cluster.allocation(&id) else {
                return Err(StoreError::Damaged(format!("clique {id} has no allocation")));
            };
            let secret = keys.of(&id).secret.clone();
            cliques.recover(id, Rendezvous::new(clique_size(allocation), secret, Some(latest)));
        }
        for (name, record) in stored.named_cliques {
            cliques.recover_named(name, record, now);
        }

        let usage = UsageBook::recover(stored.usage_accounts, stored.usage_weeks, &cluster, now)?;
        let job_commands = JobCommands::recover(stored.job_commands);
        let jobs = jobs::recover(stored.submissions, stored.jobs, &job_commands)?;
        let tests = Tests::recover(job_commands.tests());

        let mut outbox = Outbox::new(Journal::recover(stored.journal, journal_bytes));
        outbox.measuring = Measuring::recover(stored.node_retests);

        let alive_ms = stored.clock.map_or(0, |clock| clock.alive_ms);
        Ok(Self {
            cluster,
            jobs,
            now,
            context: RequestContext::default(),
            stored_alive: Duration::from_millis(alive_ms),
            keys,
            cliques,
            launches: Launches::recover(stored.launches),
            job_commands,
            tails: Tails::recover(stored.log_tails),
            tests,
            outbox,
            usage,
            metrics,
        })
    }

    /// How many records wait for a commit.
    pub fn uncommitted_changes(&self) -> usize {
        self.outbox.changes.len() + self.usage.unsaved_accounts()
    }

    /// Takes the records that must be committed before any reply is sent.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.usage.save(self.now, &mut self.outbox.changes);
        self.outbox.take_changes()
    }

    /// Logs and counts the events that have been committed.
    pub fn log_committed(&mut self) {
        self.outbox.journal.log_committed(&self.metrics);
    }
}

/// Nodes, settings and allocations.
impl Ledger {
    /// Runs a command in the core, and records each event that results.
    pub fn execute(&mut self, command: Command) -> Result<(), Refusal> {
        match self.handle(JobCommand::Cluster(command)) {
            Err(JobRefusal::Cluster(refusal)) => Err(refusal),
            // Nothing else refuses a command of the core.
            Ok(()) | Err(_) => Ok(()),
        }
    }

    /// Runs a command for the jobs or the core, and records each event that results.
    pub fn handle(&mut self, command: JobCommand) -> Result<(), JobRefusal> {
        let mut recorder = Recorder {
            keys: &mut self.keys,
            cliques: &mut self.cliques,
            launches: &mut self.launches,
            job_commands: &mut self.job_commands,
            tails: &mut self.tails,
            outbox: &mut self.outbox,
            usage: &mut self.usage,
            metrics: &self.metrics,
            stamp: Stamp { now: self.now, context: &self.context },
        };
        self.jobs.handle(command, &mut self.cluster, self.now, &mut recorder)
    }

    /// Replaces the queues and the domains. If either is refused, both stay as they were.
    pub fn configure(&mut self, settings: ClusterSettings) -> Result<(), Refusal> {
        let mut commands = Vec::new();
        if let Some(queues) = settings.queues {
            commands.push(Command::SetQueues(Arc::new(queues)));
        }
        if let Some(domains) = settings.domains {
            commands.push(Command::SetDomains(Some(Arc::new(domains))));
        }
        // Deciding changes nothing, so this finds a refusal before either command has run.
        for command in &commands {
            self.cluster.decide(command.clone(), self.now)?;
        }
        for command in commands {
            self.execute(command)?;
        }
        Ok(())
    }

    /// Makes an allocation, or finds the one that an earlier request with the same key made.
    pub fn allocate(
        &mut self,
        spec: AllocationSpec,
        keys: AllocationKeys,
    ) -> Result<AllocationId, Problem> {
        if let Some(key) = &keys.idempotency_key
            && let Some(earlier_id) = self.keys.find(key)
        {
            return match self.cluster.allocation(earlier_id) {
                Some(earlier) if earlier.spec.repeats(&spec) => Ok(earlier_id.clone()),
                _ => Err(Problem::key_reused()),
            };
        }
        let exposed = self.exposed_to_tests(&spec);
        // The keys go in first, because the recorder stores them with the allocation.
        let id = self.keys.unused_id(self.now);
        self.keys.insert(id.clone(), keys);
        if let Err(refusal) = self.execute(Command::Allocate(id.clone(), spec)) {
            self.keys.remove(&id);
            if self.make_way(exposed, &refusal) {
                return Err(Problem::making_way());
            }
            return Err(refusal.into());
        }
        Ok(id)
    }

    pub fn allocation(&self, id: &AllocationId) -> Result<&Allocation, Refusal> {
        self.cluster.allocation(id).ok_or(Refusal::UnknownAllocation)
    }

    pub fn node(&self, name: &NodeName) -> Result<NodeStatus<'_>, Refusal> {
        self.cluster.node(name).ok_or(Refusal::UnknownNode)
    }

    /// The secret of an allocation's clique.
    pub fn secret(&self, allocation: &Allocation) -> &str {
        &self.keys.of(&allocation.id).secret
    }

    pub fn journal(&self) -> &Journal {
        &self.outbox.journal
    }

    pub fn usage(&self) -> &UsageBook {
        &self.usage
    }

    /// Subscribes to the next change on a topic.
    pub fn watch(&mut self, topic: Topic) -> Wakeup {
        self.outbox.watchers.watch(topic)
    }
}

/// Cliques.
impl Ledger {
    /// Handles a rank's request to join an allocation's clique.
    pub fn join(&mut self, id: &AllocationId, request: JoinRequest) -> Result<Joined, Problem> {
        let allocation = self.cluster.allocation(id).ok_or(Refusal::UnknownAllocation)?;
        if allocation.state != State::Granted {
            return Err(Problem::not_granted(allocation.state));
        }
        let secret = &self.keys.of(id).secret;
        let new_rendezvous = || Rendezvous::new(clique_size(allocation), secret.clone(), None);
        self.cliques.join(id, new_rendezvous, request, self.now, &mut self.outbox.changes)
    }

    /// Handles a rank's request to join a clique that is formed by name.
    pub fn join_named(&mut self, name: String, request: JoinRequest) -> Result<Joined, Problem> {
        self.cliques.join_named(name, request, self.now, &mut self.outbox.changes)
    }
}

/// Launches and their output.
impl Ledger {
    /// Has the agents start a command on an allocation. Repeating the same command changes nothing.
    pub fn launch(
        &mut self,
        id: &AllocationId,
        launch: Launch,
        owner: Option<String>,
    ) -> Result<(), Problem> {
        let allocation = self.cluster.allocation(id).ok_or(Refusal::UnknownAllocation)?;
        if let Some(job) = self.jobs.job_on(id) {
            let detail = format!("this allocation belongs to job {}; ask for a new one", job.id);
            return Err(Problem::conflict("launched", detail));
        }
        if let Some(earlier) = self.launches.record(id) {
            if earlier.launch == launch {
                return Ok(());
            }
            let detail = "another command has been launched on this allocation; ask for a new one";
            return Err(Problem::conflict("launched", detail));
        }
        self.launches.start(&self.cluster, allocation, launch, owner, &mut self.outbox)?;
        let stamp = Stamp { now: self.now, context: &self.context };
        self.outbox.allocation_event(EventKind::Launched, id, stamp);
        Ok(())
    }

    /// Has the agents stop an allocation's command.
    pub fn stop_launch(&mut self, id: &AllocationId) -> Result<(), Problem> {
        if self.launches.record(id).is_none() {
            return Err(launches::nothing_launched());
        }
        self.launches.stop(id, &mut self.outbox);
        Ok(())
    }

    /// Keeps a node's output for the reader. Returns how many of the node's chunks have been taken.
    pub fn offer_output(
        &mut self,
        id: &AllocationId,
        node: &NodeName,
        output: Output,
    ) -> Result<u64, Problem> {
        self.launches.offer_output(id, node, output, &mut self.outbox)
    }

    /// Notes what the reader has taken, and returns the output beyond that.
    pub fn take_output(&mut self, id: &AllocationId, taken: &Taken) -> Result<Outputs, Problem> {
        self.launches.take_output(id, taken, &mut self.outbox)
    }
}
