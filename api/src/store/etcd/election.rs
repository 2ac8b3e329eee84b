//! Who leads: the replica whose lease holds the key `leader`. This only decides who tries to write.
//! That a replaced leader cannot is up to the fence on each write.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::sync::watch;

use super::gateway::{Gateway, Repeat, decoded, encoded, number};
use crate::store::{Lead, StoreError};

pub(super) const LEADER_KEY: &str = "leader";
const LEASE_TIME: Duration = Duration::from_secs(4);
const ROUND: Duration = Duration::from_millis(250);
/// Short enough to try two members within a lease.
const CALL_TIME: Duration = Duration::from_millis(1200);
/// For etcd to come up, when both start together.
const START_TIME: Duration = Duration::from_secs(15);

/// Dropping it hands the lead on at once.
pub(super) struct Election {
    pub lead: watch::Receiver<Lead>,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

struct Candidate {
    gateway: Arc<Gateway>,
    own_url: String,
    lease: Option<i64>,
    /// etcd's revision, as last seen.
    revision: i64,
}

impl Election {
    pub fn start(
        gateway: Arc<Gateway>,
        own_url: &str,
        compact_every: Option<Duration>,
    ) -> Result<Self, StoreError> {
        let (mut candidate, start) = (
            Candidate { gateway, own_url: own_url.into(), lease: None, revision: 0 },
            Instant::now(),
        );
        let first = loop {
            match candidate.stand() {
                Err(StoreError::EtcdUnreachable(_)) if start.elapsed() < START_TIME => {
                    std::thread::sleep(ROUND)
                }
                outcome => break outcome?,
            }
        };
        let ((sender, lead), (stop, stopped)) = (watch::channel(first), mpsc::channel());
        let run = move || {
            let (mut last_known, mut mark) = (Instant::now(), (Instant::now(), candidate.revision));
            log(&sender.borrow());
            while stopped.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout) {
                let lead = match candidate.stand().inspect(|_| last_known = Instant::now()) {
                    Err(_)
                        if last_known.elapsed() < LEASE_TIME
                            || matches!(*sender.borrow(), Lead::Unknown(_)) =>
                    {
                        continue;
                    }
                    outcome => {
                        outcome.unwrap_or_else(|error| Lead::Unknown(error.to_string().into()))
                    }
                };
                if compact_every.is_some_and(|time| mark.0.elapsed() >= time) {
                    let (_, old) =
                        std::mem::replace(&mut mark, (Instant::now(), candidate.revision));
                    if matches!(lead, Lead::Own(_)) {
                        candidate.compact(old);
                    }
                }
                if lead != *sender.borrow() {
                    log(&lead);
                    sender.send_replace(lead);
                }
            }
            let _ = candidate
                .lease
                .map(|lease| candidate.call("lease/revoke", json!({"ID": lease.to_string()})));
        };
        let thread = std::thread::Builder::new().name("election".into()).spawn(run);
        let thread = thread.map_err(|error| StoreError::Io {
            place: "a new thread".into(),
            cause: error.to_string(),
        })?;
        Ok(Self { lead, thread: Some((stop, thread)) })
    }
}

impl Drop for Election {
    fn drop(&mut self) {
        let _ = self.thread.take().map(|(stop, thread)| (stop.send(()), thread.join()));
    }
}

fn log(lead: &Lead) {
    match lead {
        Lead::Own(term) => tracing::info!(term, "leading"),
        Lead::Other(leader) => tracing::info!(leader = &**leader, "following"),
        Lead::Unknown(cause) => tracing::warn!("{cause}"),
    }
}

impl Candidate {
    fn call(&self, path: &str, body: serde_json::Value) -> Result<serde_json::Value, StoreError> {
        self.gateway.call(path, &body, Repeat::Safe, CALL_TIME)
    }

    /// etcd keeps every old value until it is told otherwise, and stops once they fill its quota.
    fn compact(&self, revision: i64) {
        match self.call("kv/compaction", json!({"revision": revision.to_string()})) {
            Err(error) if !error.to_string().contains("has been compacted") => {
                tracing::warn!("etcd's history is not compacted: {error}")
            }
            _ => {}
        }
    }

    /// Renews the lease, takes the key if it is free, and says who has it.
    fn stand(&mut self) -> Result<Lead, StoreError> {
        if let Some(lease) = self.lease {
            let renewed = self.call("lease/keepalive", json!({"ID": lease.to_string()}))?;
            self.lease.take_if(|_| number(&renewed["result"]["TTL"]) <= 0);
        }
        let key = self.gateway.key(LEADER_KEY);
        let found = self.call("kv/range", json!({"key": key}))?;
        self.revision = number(&found["header"]["revision"]);
        let mut holder = found["kvs"][0].clone();
        if holder.is_null() {
            if self.lease.is_none() {
                self.lease = Some(number(
                    &self.call("lease/grant", json!({"TTL": LEASE_TIME.as_secs()}))?["ID"],
                ));
            }
            let put = json!({"key": key, "value": encoded(&self.own_url), "lease": self.lease.unwrap_or(0).to_string()});
            let is_free = json!({"key": key, "target": "CREATE", "create_revision": "0"});
            self.call("kv/txn", json!({"compare": [is_free], "success": [{"request_put": put}]}))?;
            holder = self.call("kv/range", json!({"key": key}))?["kvs"][0].clone();
        }
        let url = String::from_utf8_lossy(&decoded(&holder["value"])).into_owned();
        Ok(if !holder.is_null() && Some(number(&holder["lease"])) == self.lease {
            Lead::Own(number(&holder["create_revision"]))
        } else if url.is_empty() || url == self.own_url {
            Lead::Unknown("no replica leads just now".into())
        } else {
            Lead::Other(url.into())
        })
    }
}
