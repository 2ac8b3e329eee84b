//! The client: one method for each route of the service. Those for jobs are in `job_calls`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
#[cfg(feature = "topology")]
use tightknit_topology::Topology;
use ureq::http::{Method, Uri};

#[cfg(feature = "topology")]
use crate::RegisteredNode;
use crate::call::{Call, escaped};
use crate::capabilities::Capabilities;
use crate::token::random_token;
use crate::transport::Transport;
use crate::{
    Access, Allocation, AllocationPage, AllocationRequest, Audit, AuditQuery, Error, EventPage,
    FindingPage, GangRequest, JoinReply, JoinRequest, Launch, LoadedDomains, Node, NodeChange,
    NodePage, Output, Outputs, QueueList, QueueUsage, Report, Room, Taken, UsageGrouping,
    UsagePage, UsageQuery, UsageStep, Work,
};

const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// How much longer than other calls a backup may take.
const BACKUP_TIME: Duration = Duration::from_secs(300);

/// A blocking client for one service.
///
/// Given the URLs of several replicas, the client moves on to the next when one fails. It repeats a
/// call whose outcome is unknown, which is safe for every call.
#[derive(Debug, Clone)]
pub struct Client {
    pub(crate) transport: Transport,
}

impl Client {
    /// A client for a URL such as `http://127.0.0.1:7450`, or for several, comma-separated. The
    /// token and the TLS files come [from the environment](Access::from_env).
    pub fn new(url: &str) -> Result<Self, Error> {
        Self::with_access(url, Access::from_env())
    }

    /// Like [`Self::new`], with the given token and TLS files.
    pub fn with_access(url: &str, access: Access) -> Result<Self, Error> {
        Ok(Self { transport: Transport::new(url, access)? })
    }

    /// Sets the time limit of each call, repeats included: 40 seconds by default, at most a day.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.transport.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Sets for how long a failed call is repeated: 20 seconds by default.
    #[must_use]
    pub fn with_retry_time(mut self, retry_time: Duration) -> Self {
        self.transport.retry_time = retry_time;
        self
    }

    /// The service's URLs, comma-separated.
    pub fn url(&self) -> String {
        self.transport.all_urls()
    }

    /// The `host:port` of the replica that answered last.
    pub fn address(&self) -> String {
        let uri: Uri = self.transport.current_url().parse().unwrap_or_default();
        let default_port = if uri.scheme_str() == Some("https") { 443 } else { 80 };
        let port = uri.port_u16().unwrap_or(default_port);
        format!("{}:{port}", uri.host().unwrap_or_default())
    }

    /// Registers a node, or replaces its topology.
    #[cfg(feature = "topology")]
    pub fn register_node(&self, name: &str, topology: &Topology) -> Result<RegisteredNode, Error> {
        self.fetch(Call::new(Method::PUT, node_path(name, "")).json(topology))
    }

    /// A node's current state.
    pub fn node(&self, name: &str) -> Result<Node, Error> {
        self.fetch(Call::new(Method::GET, node_path(name, "")))
    }

    /// A node's topology, with the weights that the service uses.
    #[cfg(feature = "topology")]
    pub fn topology(&self, name: &str) -> Result<Topology, Error> {
        let dump = self.transport.send(&Call::new(Method::GET, node_path(name, "/topology")))?;
        match tightknit_topology::shared::parse_tolerant(&dump) {
            Ok(reading) => Ok(reading.topology),
            Err(error) => Err(self.bad_reply(error)),
        }
    }

    /// A page of nodes: the first, or the one that an earlier page's `next` names.
    pub fn nodes(&self, cursor: Option<&str>) -> Result<NodePage, Error> {
        self.fetch(Call::new(Method::GET, "nodes").query("cursor", cursor))
    }

    /// What `tightknit doctor` finds on a page of nodes: the first, or the one that `cursor` names.
    pub fn findings(&self, cursor: Option<&str>) -> Result<FindingPage, Error> {
        self.fetch(Call::new(Method::GET, "findings").query("cursor", cursor))
    }

    /// Labels, cordons, drains or opens a node.
    pub fn change_node(&self, name: &str, change: &NodeChange) -> Result<Node, Error> {
        self.fetch(Call::new(Method::PATCH, node_path(name, "")).json(change))
    }

    /// The queues' limits and use.
    pub fn queues(&self) -> Result<QueueList, Error> {
        self.fetch(Call::new(Method::GET, "queues"))
    }

    /// The recent usage of a queue and its users. The queue must have a half-life.
    pub fn queue_usage(&self, name: &str) -> Result<QueueUsage, Error> {
        self.fetch(Call::new(Method::GET, format!("queues/{}/usage", escaped(name))))
    }

    /// Replaces the queues with those of a YAML file. If the file is refused, the old queues stay.
    pub fn set_queues(&self, file: &[u8]) -> Result<QueueList, Error> {
        self.fetch(Call::new(Method::PUT, "queues").body(file.to_vec()))
    }

    /// Replaces the domains with those of our YAML, of Slurm's topology or of `ibnetdiscover`.
    pub fn set_domains(&self, file: &[u8]) -> Result<LoadedDomains, Error> {
        self.fetch(Call::new(Method::PUT, "domains").body(file.to_vec()))
    }

    /// Removes a node, none of whose GPUs may be allocated.
    pub fn remove_node(&self, name: &str) -> Result<(), Error> {
        self.send(Call::new(Method::DELETE, node_path(name, "")))
    }

    /// Asks for GPUs. A repeat with the same `idempotency_key` gets the same allocation. Without a
    /// key, the client makes one for its own repeats.
    pub fn allocate(
        &self,
        request: &AllocationRequest,
        idempotency_key: Option<&str>,
    ) -> Result<Allocation, Error> {
        self.create("allocations", request, idempotency_key)
    }

    /// For the Kubernetes controller: asks for GPUs for pods, on nodes that their kubelet owns.
    #[doc(hidden)]
    pub fn allocate_gang(&self, request: &GangRequest) -> Result<Allocation, Error> {
        self.create("gangs", request, None)
    }

    /// For the Kubernetes controller: replaces the nodes that a waiting gang's pods fit.
    #[doc(hidden)]
    pub fn set_rooms(&self, id: &str, rooms: &BTreeMap<String, Room>) -> Result<(), Error> {
        self.send(Call::new(Method::PUT, format!("gangs/{}/rooms", escaped(id))).json(rooms))
    }

    /// What [`Self::allocate`] would answer now, with an explanation. Nothing is allocated.
    /// A request that waits also learns [whom it would preempt](Allocation::would_preempt).
    pub fn dry_run(&self, request: &AllocationRequest) -> Result<Allocation, Error> {
        self.fetch(Call::new(Method::POST, "allocations?dry_run=true").json(request))
    }

    /// An allocation with its explanation and runner-up, and without its secret.
    pub fn explain(&self, id: &str) -> Result<Allocation, Error> {
        self.fetch(Call::new(Method::GET, allocation_path(id, "/explain")))
    }

    /// An allocation's current state.
    pub fn allocation(&self, id: &str) -> Result<Allocation, Error> {
        self.fetch(Call::new(Method::GET, allocation_path(id, "")))
    }

    /// A page of live allocations: the first, or the one that an earlier page's `next` names.
    pub fn allocations(&self, cursor: Option<&str>) -> Result<AllocationPage, Error> {
        self.fetch(Call::new(Method::GET, "allocations").query("cursor", cursor))
    }

    /// Restarts an allocation's lease.
    pub fn renew(&self, id: &str) -> Result<Allocation, Error> {
        self.fetch(Call::new(Method::POST, allocation_path(id, "/renew")))
    }

    /// Ends an allocation. The call is safe to repeat.
    pub fn release(&self, id: &str) -> Result<(), Error> {
        self.send(Call::new(Method::DELETE, allocation_path(id, "")))
    }

    /// One round of a rendezvous. `tightknit-collectives` runs the rounds for you.
    pub fn join(&self, clique: &str, request: &JoinRequest) -> Result<JoinReply, Error> {
        let path = format!("cliques/{}/join", escaped(clique));
        self.fetch(Call::new(Method::POST, path).json(request))
    }

    /// Returns the allocation once its state, notice or faults differ from those of `known`, or
    /// after `wait`, which is at most a minute.
    pub fn await_change(&self, known: &Allocation, wait: Duration) -> Result<Allocation, Error> {
        let call = Call::new(Method::GET, allocation_path(&known.id, ""));
        self.fetch(call.long_poll(wait).query("after", Some(&known.revision)))
    }

    /// Returns the events that follow the event `after` as soon as there are any, or an empty page
    /// after `wait`. `None` starts from now, and 0 from the oldest event that is kept.
    pub fn events(&self, after: Option<u64>, wait: Duration) -> Result<EventPage, Error> {
        self.fetch(Call::new(Method::GET, "events").long_poll(wait).query("after", after))
    }

    /// Who held which GPUs when.
    pub fn audit(&self, query: &AuditQuery) -> Result<Audit, Error> {
        let AuditQuery { node, gpu, user, queue, since_ms, until_ms, cursor, limit } = query;
        let call = Call::new(Method::GET, "audit")
            .query("node", node.as_ref())
            .query("gpu", gpu.as_ref())
            .query("user", user.as_ref())
            .query("queue", queue.as_ref())
            .query("since_ms", *since_ms)
            .query("until_ms", *until_ms)
            .query("cursor", cursor.as_ref())
            .query("limit", *limit);
        self.fetch(call)
    }

    /// A page of what users, queues or GPU models have used in a period.
    pub fn usage(&self, query: &UsageQuery) -> Result<UsagePage, Error> {
        let UsageQuery { by, since_ms, until_ms, user, queue, step, cursor, limit } = query;
        let call = Call::new(Method::GET, "usage")
            .query("by", by.map(UsageGrouping::as_str))
            .query("since_ms", *since_ms)
            .query("until_ms", *until_ms)
            .query("user", user.as_ref())
            .query("queue", queue.as_ref())
            .query("step", step.map(UsageStep::as_str))
            .query("cursor", cursor.as_ref())
            .query("limit", *limit);
        self.fetch(call)
    }

    /// All that the service has stored, secrets included, as `tightknit restore` reads it.
    pub fn backup(&self) -> Result<Vec<u8>, Error> {
        self.transport.send(&Call::new(Method::GET, "backup").extra_time(BACKUP_TIME))
    }

    /// Has the agents of an allocation's nodes start a command for each GPU.
    #[doc(hidden)]
    pub fn launch(&self, id: &str, launch: &Launch) -> Result<(), Error> {
        self.send(Call::new(Method::PUT, allocation_path(id, "/launch")).json(launch))
    }

    /// Has the agents stop an allocation's command.
    #[doc(hidden)]
    pub fn stop_launch(&self, id: &str) -> Result<(), Error> {
        self.send(Call::new(Method::DELETE, allocation_path(id, "/launch")))
    }

    /// Returns a command's output beyond what is `taken` as soon as there is any, or no output
    /// after `wait`.
    #[doc(hidden)]
    pub fn read_output(&self, id: &str, taken: &Taken, wait: Duration) -> Result<Outputs, Error> {
        let call = Call::new(Method::POST, allocation_path(id, "/output"));
        self.fetch(call.json(taken).long_poll(wait))
    }

    /// For an agent: registers its node. A new node takes no job before its first report.
    #[doc(hidden)]
    #[cfg(feature = "topology")]
    pub fn enlist_node(&self, node: &str, topology: &Topology) -> Result<RegisteredNode, Error> {
        self.enlist_labelled_node(node, topology, &[])
    }

    /// As [`Self::enlist_node`], with `KEY=VALUE` labels that name the node's domains.
    #[cfg(feature = "topology")]
    #[doc(hidden)]
    pub fn enlist_labelled_node(
        &self,
        node: &str,
        topology: &Topology,
        labels: &[String],
    ) -> Result<RegisteredNode, Error> {
        let labels = (!labels.is_empty()).then(|| labels.join(","));
        let call = Call::new(Method::PUT, node_path(node, "?await_report=true"));
        self.fetch(call.query("labels", labels).json(topology))
    }

    /// For an agent: reports the state of its node.
    #[doc(hidden)]
    pub fn report(&self, node: &str, report: &Report) -> Result<(), Error> {
        let call = Call::new(Method::PUT, node_path(node, "/report"));
        self.send(with_capabilities(call).json(report))
    }

    /// For an agent: returns its node's work once the revision differs from `after`, or after
    /// `wait`.
    #[doc(hidden)]
    pub fn work(&self, node: &str, after: Option<&str>, wait: Duration) -> Result<Work, Error> {
        let call = Call::new(Method::GET, node_path(node, "/work"));
        self.fetch(with_capabilities(call).long_poll(wait).query("after", after))
    }

    /// For an agent: offers output, and waits up to `wait` for the reader to take it.
    #[doc(hidden)]
    pub fn offer_output(
        &self,
        node: &str,
        id: &str,
        output: &Output,
        wait: Duration,
    ) -> Result<Taken, Error> {
        let path = format!("nodes/{}/output/{}", escaped(node), escaped(id));
        self.fetch(Call::new(Method::PUT, path).json(output).long_poll(wait))
    }

    /// Makes a `POST` that is safe to repeat, since it carries a key.
    pub(crate) fn create<T: DeserializeOwned>(
        &self,
        path: &str,
        request: &impl Serialize,
        idempotency_key: Option<&str>,
    ) -> Result<T, Error> {
        let key = match idempotency_key {
            Some(key) => key.to_owned(),
            None => random_token()
                .map_err(|error| Error::BadCall(format!("cannot get random bytes: {error}")))?,
        };
        self.fetch(Call::new(Method::POST, path).header("Idempotency-Key", key).json(request))
    }

    /// Makes a call, and parses its reply as JSON.
    pub(crate) fn fetch<T: DeserializeOwned>(&self, call: Call) -> Result<T, Error> {
        let reply = self.transport.send(&call)?;
        serde_json::from_slice(&reply).map_err(|error| self.bad_reply(error))
    }

    /// Makes a call whose reply has no body.
    pub(crate) fn send(&self, call: Call) -> Result<(), Error> {
        self.transport.send(&call)?;
        Ok(())
    }

    pub(crate) fn bad_reply(&self, cause: impl ToString) -> Error {
        Error::BadReply { url: self.transport.current_url().into(), cause: cause.to_string() }
    }
}

/// Adds the header in which an agent states what it can do.
fn with_capabilities(call: Call) -> Call {
    call.header(Capabilities::HEADER, Capabilities::current().to_string())
}

pub(crate) fn node_path(name: &str, suffix: &str) -> String {
    format!("nodes/{}{suffix}", escaped(name))
}

pub(crate) fn allocation_path(id: &str, suffix: &str) -> String {
    format!("allocations/{}{suffix}", escaped(id))
}

/// Collects all items of a list. `page` returns the items at a cursor, and the next cursor.
pub fn all_pages<T>(
    page: impl Fn(Option<&str>) -> Result<(Vec<T>, Option<String>), Error>,
) -> Result<Vec<T>, Error> {
    let mut all_items = Vec::new();
    let mut cursor: Option<String> = None;
    loop {
        let (items, next) = page(cursor.as_deref())?;
        all_items.extend(items);
        // A cursor that does not advance would otherwise loop forever.
        if next.is_none() || next == cursor {
            return Ok(all_items);
        }
        cursor = next;
    }
}
