use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tightknit_topology::Topology;
use ureq::http::{Method, Uri};

use crate::transport::{Call, Transport};
use crate::{
    Access, Allocation, AllocationPage, AllocationRequest, Audit, AuditQuery, Error, EventPage,
    GangRequest, JoinReply, JoinRequest, Launch, LoadedDomains, Node, NodeChange, NodePage, Output,
    Outputs, QueueList, RegisteredNode, Report, Room, Taken, Work,
};

const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MAX_WAIT: Duration = Duration::from_secs(60);
const BACKUP_TIME: Duration = Duration::from_secs(300);

/// A blocking client for one service.
///
/// Given the URLs of several replicas, it moves on to the next when one fails. It repeats a call
/// whose outcome is unknown, which is safe for all of them.
#[derive(Debug, Clone)]
pub struct Client(Transport);

impl Client {
    /// A client for a URL such as `http://127.0.0.1:7450`, or several parted by commas. It takes its
    /// token and TLS files [from the environment](Access::from_env).
    pub fn new(url: &str) -> Result<Self, Error> {
        Self::with_access(url, Access::from_env())
    }

    /// The same with this token and these files.
    pub fn with_access(url: &str, access: Access) -> Result<Self, Error> {
        Transport::new(url, access).map(Self)
    }

    /// The same client with another limit on each call, repeats included: 40 seconds by default, at most a day.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// The same client, repeating a call for this long: 20 seconds by default.
    #[must_use]
    pub fn with_retry_time(mut self, retry_time: Duration) -> Self {
        self.0.retry_time = retry_time;
        self
    }

    /// The service's URLs, parted by commas.
    pub fn url(&self) -> String {
        self.0.urls()
    }

    /// The `host:port` of the replica that answered last.
    pub fn address(&self) -> String {
        let uri: Uri = self.0.url().parse().unwrap_or_default();
        let port =
            uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
        format!("{}:{port}", uri.host().unwrap_or_default())
    }

    /// Registers a node, or replaces its topology.
    pub fn register_node(&self, name: &str, topology: &Topology) -> Result<RegisteredNode, Error> {
        self.json(Method::PUT, &format!("nodes/{}", escaped(name)), topology)
    }

    /// A node as it stands.
    pub fn node(&self, name: &str) -> Result<Node, Error> {
        self.bodiless(Method::GET, &format!("nodes/{}", escaped(name)))
    }

    /// A node's topology, with the weights that the service goes by.
    pub fn topology(&self, name: &str) -> Result<Topology, Error> {
        let dump = self.0.send(&call(Method::GET, &format!("nodes/{}/topology", escaped(name))))?;
        let reading = tightknit_topology::parse(&dump).map_err(|error| self.bad_reply(error))?;
        Ok(reading.topology)
    }

    /// A page of nodes: the first, or the one that an earlier page's `next` names.
    pub fn nodes(&self, cursor: Option<&str>) -> Result<NodePage, Error> {
        self.page("nodes", cursor)
    }

    /// Labels, cordons, drains or opens a node.
    pub fn change_node(&self, name: &str, change: &NodeChange) -> Result<Node, Error> {
        self.json(Method::PATCH, &format!("nodes/{}", escaped(name)), change)
    }

    /// The queues as they stand.
    pub fn queues(&self) -> Result<QueueList, Error> {
        self.bodiless(Method::GET, "queues")
    }

    /// Replaces the queues with those of a YAML file. If it is refused, the old ones stay.
    pub fn set_queues(&self, file: &[u8]) -> Result<QueueList, Error> {
        self.call(Call { body: file, ..call(Method::PUT, "queues") })
    }

    /// Replaces the domains with those of a YAML file or of Slurm's `topology.conf`.
    pub fn set_domains(&self, file: &[u8]) -> Result<LoadedDomains, Error> {
        self.call(Call { body: file, ..call(Method::PUT, "domains") })
    }

    /// Removes a node, none of whose GPUs may be allocated.
    pub fn remove_node(&self, name: &str) -> Result<(), Error> {
        self.0.send(&call(Method::DELETE, &format!("nodes/{}", escaped(name)))).map(drop)
    }

    /// Asks for GPUs. A repeat with the same `idempotency_key` gets the same allocation. Without one,
    /// the client makes a key for its own repeats.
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
        self.put(&format!("gangs/{}/rooms", escaped(id)), rooms)
    }

    fn create(
        &self,
        path: &str,
        request: &impl Serialize,
        idempotency_key: Option<&str>,
    ) -> Result<Allocation, Error> {
        let key = idempotency_key.map_or_else(random_token, |key| Ok(key.into()));
        let key =
            key.map_err(|error| Error::BadCall(format!("cannot get random bytes: {error}")))?;
        self.call(Call {
            body: &encoded(request),
            idempotency_key: Some(&key),
            ..call(Method::POST, path)
        })
    }

    /// What [`Self::allocate`] would answer now, with its explanation. Nothing is allocated.
    pub fn dry_run(&self, request: &AllocationRequest) -> Result<Allocation, Error> {
        self.json(Method::POST, "allocations?dry_run=true", request)
    }

    /// An allocation with its explanation and runner-up, and without its secret.
    pub fn explain(&self, id: &str) -> Result<Allocation, Error> {
        self.bodiless(Method::GET, &format!("allocations/{}/explain", escaped(id)))
    }

    /// An allocation as it stands.
    pub fn allocation(&self, id: &str) -> Result<Allocation, Error> {
        self.bodiless(Method::GET, &format!("allocations/{}", escaped(id)))
    }

    /// A page of live allocations: the first, or the one that an earlier page's `next` names.
    pub fn allocations(&self, cursor: Option<&str>) -> Result<AllocationPage, Error> {
        self.page("allocations", cursor)
    }

    /// Starts an allocation's lease afresh.
    pub fn renew(&self, id: &str) -> Result<Allocation, Error> {
        self.bodiless(Method::POST, &format!("allocations/{}/renew", escaped(id)))
    }

    /// Ends an allocation. Repeating it is safe.
    pub fn release(&self, id: &str) -> Result<(), Error> {
        self.0.send(&call(Method::DELETE, &format!("allocations/{}", escaped(id)))).map(drop)
    }

    /// One round of a rendezvous. `tightknit-collectives` runs the rounds for you.
    pub fn join(&self, clique: &str, request: &JoinRequest) -> Result<JoinReply, Error> {
        self.json(Method::POST, &format!("cliques/{}/join", escaped(clique)), request)
    }

    /// The allocation once its state, notice or faults differ from those of `known`, or after
    /// `wait`, which is at most a minute.
    pub fn await_change(&self, known: &Allocation, wait: Duration) -> Result<Allocation, Error> {
        self.call(waiting(
            Method::GET,
            &format!("allocations/{}", escaped(&known.id)),
            Some(&known.revision),
            wait,
        ))
    }

    /// The events after that one, as soon as there are any, or none after `wait`. `None` starts from
    /// now, and 0 from the oldest that is kept.
    pub fn events(&self, after: Option<u64>, wait: Duration) -> Result<EventPage, Error> {
        self.call(waiting(Method::GET, "events", after.map(|id| id.to_string()).as_deref(), wait))
    }

    /// Who held which GPUs when.
    pub fn audit(&self, query: &AuditQuery) -> Result<Audit, Error> {
        let fields = serde_json::to_value(query).unwrap_or_default();
        let given = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let pairs = given.map(|(name, value)| {
            format!("{name}={}", escaped(value.as_str().unwrap_or(&value.to_string())))
        });
        self.bodiless(Method::GET, &format!("audit?{}", Vec::from_iter(pairs).join("&")))
    }

    /// All that the service has stored, secrets included, as `tightknit restore` reads it.
    pub fn backup(&self) -> Result<Vec<u8>, Error> {
        self.0.send(&Call { hold: BACKUP_TIME, ..call(Method::GET, "backup") })
    }

    /// Has the agents of an allocation's nodes start a command for each GPU.
    #[doc(hidden)]
    pub fn launch(&self, id: &str, launch: &Launch) -> Result<(), Error> {
        self.put(&format!("allocations/{}/launch", escaped(id)), launch)
    }

    /// Has them stop it.
    #[doc(hidden)]
    pub fn stop_launch(&self, id: &str) -> Result<(), Error> {
        self.0.send(&call(Method::DELETE, &format!("allocations/{}/launch", escaped(id)))).map(drop)
    }

    /// Its output beyond what is `taken`, as soon as there is any, or none after `wait`.
    #[doc(hidden)]
    pub fn read_output(&self, id: &str, taken: &Taken, wait: Duration) -> Result<Outputs, Error> {
        self.call(Call {
            body: &encoded(taken),
            ..waiting(Method::POST, &format!("allocations/{}/output", escaped(id)), None, wait)
        })
    }

    /// For an agent: registers its node. A new one takes no job before its first report.
    #[doc(hidden)]
    pub fn enlist_node(&self, node: &str, topology: &Topology) -> Result<RegisteredNode, Error> {
        self.json(Method::PUT, &format!("nodes/{}?await_report=true", escaped(node)), topology)
    }

    /// For an agent: tells what it has seen on its node.
    #[doc(hidden)]
    pub fn report(&self, node: &str, report: &Report) -> Result<(), Error> {
        self.put(&format!("nodes/{}/report", escaped(node)), report)
    }

    /// For an agent: its node's work, once that differs from the revision `after`, or after `wait`.
    #[doc(hidden)]
    pub fn work(&self, node: &str, after: Option<&str>, wait: Duration) -> Result<Work, Error> {
        self.call(waiting(Method::GET, &format!("nodes/{}/work", escaped(node)), after, wait))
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
        self.call(Call { body: &encoded(output), ..waiting(Method::PUT, &path, None, wait) })
    }

    fn page<T: DeserializeOwned>(&self, list: &str, cursor: Option<&str>) -> Result<T, Error> {
        let query = cursor.map(|cursor| format!("?cursor={}", escaped(cursor)));
        self.bodiless(Method::GET, &format!("{list}{}", query.unwrap_or_default()))
    }

    fn bodiless<T: DeserializeOwned>(&self, method: Method, path: &str) -> Result<T, Error> {
        self.call(call(method, path))
    }

    fn json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, Error> {
        self.call(Call { body: &encoded(body), ..call(method, path) })
    }

    fn put(&self, path: &str, body: &impl Serialize) -> Result<(), Error> {
        self.0.send(&Call { body: &encoded(body), ..call(Method::PUT, path) }).map(drop)
    }

    fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T, Error> {
        serde_json::from_slice(&self.0.send(&call)?).map_err(|error| self.bad_reply(error))
    }

    fn bad_reply(&self, cause: impl ToString) -> Error {
        Error::BadReply { url: self.0.url().into(), cause: cause.to_string() }
    }
}

fn call(method: Method, path: &str) -> Call<'static> {
    Call { method, path: path.into(), ..Call::default() }
}

fn waiting(method: Method, path: &str, after: Option<&str>, wait: Duration) -> Call<'static> {
    let (hold, after) =
        (wait.min(MAX_WAIT), after.map(|after| format!("&after={}", escaped(after))));
    Call {
        hold,
        ..call(
            method,
            &format!("{path}?wait_seconds={}{}", hold.as_secs(), after.unwrap_or_default()),
        )
    }
}

fn encoded(body: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(body).expect("wire types have only string keys")
}

/// All items of a list. `page` gives those at a cursor, and the next cursor.
pub fn all_pages<T>(
    page: impl Fn(Option<&str>) -> Result<(Vec<T>, Option<String>), Error>,
) -> Result<Vec<T>, Error> {
    let (mut items, mut cursor) = page(None)?;
    while let Some(current) = cursor {
        let (more, next) = page(Some(&current))?;
        items.extend(more);
        cursor = next.filter(|next| *next != current);
    }
    Ok(items)
}

/// 128 random bits as text.
#[doc(hidden)]
pub fn random_token() -> std::io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
    Ok(hex::encode(bytes))
}

/// Percent-encodes all that could end a path segment or a query value.
fn escaped(text: &str) -> impl std::fmt::Display {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    percent_encoding::utf8_percent_encode(text, RESERVED)
}
