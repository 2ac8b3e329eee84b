//! Elects the leader among the replicas: the one whose lease holds the key `leader`.
//!
//! The election only decides who tries to write. What stops a replaced leader from writing is the
//! fence on each transaction.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;

use super::gateway::{Gateway, Retry};
use super::messages::{
    Compact, Condition, GrantLease, Int64, KeyValue, Operation, Put, Range, RenewLease, Request,
    RevokeLease, Transaction,
};
use crate::store::backend::Lead;
use crate::store::error::StoreError;

/// Holds the leader's URL. The revision at which the key was created is the leader's term.
pub(super) const LEADER_KEY: &str = "leader";
const LEASE_DURATION: Duration = Duration::from_secs(4);
const CAMPAIGN_INTERVAL: Duration = Duration::from_millis(250);
/// Short enough to try two members within a lease.
const CALL_TIMEOUT: Duration = Duration::from_millis(1200);
/// How long a replica waits for etcd to come up, when both start together.
const START_TIMEOUT: Duration = Duration::from_secs(15);
const COMPACTION_ADVICE: &str = "if only etcd's root may compact, start etcd with \
    --auto-compaction-retention=5m, and give this service --etcd-compact-seconds 0";

/// This replica's part in the election, which runs on a thread. Dropping it resigns at once.
pub(super) struct Election {
    pub lead: watch::Receiver<Lead>,
    /// Once given, this gauge is 1 while this replica leads and its last compaction has failed.
    pub compaction_failing: Arc<OnceLock<Gauge>>,
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Election {
    /// Campaigns once, so that the leader is known, and then starts the thread.
    pub fn start(
        gateway: Arc<Gateway>,
        own_url: &str,
        compact_every: Option<Duration>,
    ) -> Result<Self, StoreError> {
        let compaction_failing = Arc::new(OnceLock::new());
        let mut candidate = Candidate {
            gateway,
            own_url: own_url.into(),
            lease: None,
            revision: Int64(0),
            compaction_failing: Arc::clone(&compaction_failing),
        };
        let first_lead = candidate.campaign_once_etcd_is_up()?;
        log(&first_lead);

        let (lead_sender, lead) = watch::channel(first_lead);
        let (stop, stop_receiver) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("election".into())
            .spawn(move || candidate.run(&lead_sender, &stop_receiver, compact_every))
            .map_err(|error| StoreError::Io {
                place: "a new thread".into(),
                cause: error.to_string(),
            })?;
        Ok(Self { lead, compaction_failing, stop, thread: Some(thread) })
    }
}

impl Drop for Election {
    fn drop(&mut self) {
        // Either call fails only if the thread has panicked, and then its lease expires by itself.
        let _ = self.stop.send(());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Candidate {
    gateway: Arc<Gateway>,
    own_url: String,
    /// The id of this replica's lease, if it has one.
    lease: Option<Int64>,
    /// etcd's revision, as last seen.
    revision: Int64,
    compaction_failing: Arc<OnceLock<Gauge>>,
}

/// etcd's revision at one moment. One compaction interval later, older history is dropped.
struct Checkpoint {
    time: Instant,
    revision: Int64,
}

impl Candidate {
    /// Campaigns and publishes the leader until told to stop, and then resigns.
    fn run(
        mut self,
        published: &watch::Sender<Lead>,
        stop: &mpsc::Receiver<()>,
        compact_every: Option<Duration>,
    ) {
        let mut last_answer = Instant::now();
        let mut checkpoint = self.checkpoint();
        while stop.recv_timeout(CAMPAIGN_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let lead = match self.campaign() {
                Ok(lead) => {
                    last_answer = Instant::now();
                    lead
                }
                // The last known leader stands for as long as its lease could.
                Err(_) if last_answer.elapsed() < LEASE_DURATION => continue,
                // An outage is published and logged once.
                Err(_) if matches!(*published.borrow(), Lead::Unknown(_)) => continue,
                Err(error) => Lead::Unknown(error.to_string().into()),
            };

            if compact_every.is_some_and(|interval| checkpoint.time.elapsed() >= interval) {
                let previous = std::mem::replace(&mut checkpoint, self.checkpoint());
                let mut has_failed = false;
                if matches!(lead, Lead::Own(_))
                    && let Err(error) = self.compact(previous.revision)
                {
                    tracing::warn!("etcd's history is not compacted: {error}; {COMPACTION_ADVICE}");
                    has_failed = true;
                }
                if let Some(gauge) = self.compaction_failing.get() {
                    gauge.set(has_failed.into());
                }
            }
            if lead != *published.borrow() {
                log(&lead);
                published.send_replace(lead);
            }
        }
        self.resign();
    }

    fn campaign_once_etcd_is_up(&mut self) -> Result<Lead, StoreError> {
        let start = Instant::now();
        loop {
            match self.campaign() {
                Err(StoreError::EtcdUnreachable(_)) if start.elapsed() < START_TIMEOUT => {
                    std::thread::sleep(CAMPAIGN_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }

    /// Renews the lease, takes the leader's key if the key is free, and says who has the key.
    fn campaign(&mut self) -> Result<Lead, StoreError> {
        self.renew_lease()?;
        let mut leader_key = self.read_leader_key()?;
        if leader_key.is_none() {
            self.try_to_take_leader_key()?;
            leader_key = self.read_leader_key()?;
        }

        if let Some(leader_key) = leader_key {
            if Some(leader_key.lease) == self.lease {
                return Ok(Lead::Own(leader_key.create_revision.0));
            }
            // A restore has no URL. Our own URL under another lease is left from before a restart.
            let url = String::from_utf8_lossy(&leader_key.value.0);
            if !url.is_empty() && url != self.own_url {
                return Ok(Lead::Other(url.into()));
            }
        }
        Ok(Lead::Unknown("no replica leads just now".into()))
    }

    /// Renews the lease if there is one, and forgets a lease that has expired.
    fn renew_lease(&mut self) -> Result<(), StoreError> {
        if let Some(id) = self.lease {
            let renewed = self.call(&RenewLease { id })?.result;
            if renewed.seconds_left.0 <= 0 {
                self.lease = None;
            }
        }
        Ok(())
    }

    fn read_leader_key(&mut self) -> Result<Option<KeyValue>, StoreError> {
        let reply = self.call(&Range::one_key(self.gateway.key(LEADER_KEY)))?;
        self.revision = reply.header.revision;
        Ok(reply.kvs.into_iter().next())
    }

    /// Creates the leader's key under our lease, unless another replica is quicker.
    fn try_to_take_leader_key(&mut self) -> Result<(), StoreError> {
        if self.lease.is_none() {
            let granted = self.call(&GrantLease { seconds: LEASE_DURATION.as_secs() })?;
            self.lease = Some(granted.id);
        }
        let key = self.gateway.key(LEADER_KEY);
        let is_absent = Condition::CreatedAt { key: key.clone(), create_revision: Int64(0) };
        let value = Some(BASE64_STANDARD.encode(&self.own_url));
        let put = Put { key, value, lease: self.lease, ..Put::default() };
        self.call(&Transaction { compare: [is_absent], success: vec![Operation::Put(put)] })?;
        Ok(())
    }

    /// Revokes the lease, which deletes the leader's key if the key is ours.
    fn resign(&self) {
        if let Some(id) = self.lease {
            // If this fails, the lease expires by itself.
            let _ = self.call(&RevokeLease { id });
        }
    }

    fn checkpoint(&self) -> Checkpoint {
        Checkpoint { time: Instant::now(), revision: self.revision }
    }

    /// Drops etcd's history before `revision`. etcd keeps every old value until it is told to drop
    /// them, and takes no more writes once they fill its quota.
    fn compact(&self, revision: Int64) -> Result<(), StoreError> {
        match self.call(&Compact { revision }) {
            Err(StoreError::EtcdRefused(cause)) if cause.contains("has been compacted") => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    fn call<R: Request>(&self, request: &R) -> Result<R::Reply, StoreError> {
        self.gateway.call(request, Retry::Safe, CALL_TIMEOUT)
    }
}

fn log(lead: &Lead) {
    match lead {
        Lead::Own(term) => tracing::info!(term, "leading"),
        Lead::Other(leader) => tracing::info!(leader = &**leader, "following"),
        Lead::Unknown(cause) => tracing::warn!("{cause}"),
    }
}
