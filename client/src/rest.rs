use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tightknit_topology::Topology;
use ureq::Agent;
use ureq::http::{Method, Request, Uri, request};

use crate::{
    Allocation, AllocationPage, AllocationRequest, JoinReply, JoinRequest, LoadedDomains, Node,
    NodeChange, NodePage, Problem, QueueList, RegisteredNode,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(40);
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MAX_REPLY_BYTES: u64 = 64 << 20;

/// Why a call failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call could not be made as given.
    #[error("{0}")]
    BadCall(String),
    /// No answer came. The service may or may not have acted.
    #[error("no answer from {url}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The service's address.
        url: String,
        /// What the network said.
        cause: String,
    },
    /// The service said no.
    #[error("{} (HTTP {})", .0.detail, .0.status)]
    Refused(Problem),
    /// Something answered, but not as a Tightknit service does.
    #[error("{url} does not answer like a Tightknit service: {cause}")]
    #[non_exhaustive]
    BadReply {
        /// The service's address.
        url: String,
        /// What was wrong with the reply.
        cause: String,
    },
}

/// A blocking client for one service. It connects directly, whatever proxy the environment names.
#[derive(Debug, Clone)]
pub struct Client {
    url: String,
    agent: Agent,
    timeout: Duration,
}

impl Client {
    /// A client for the service at a URL such as `http://127.0.0.1:7450`.
    pub fn new(url: &str) -> Result<Self, Error> {
        let url = url.trim().trim_end_matches('/');
        let usable = |uri: Uri| uri.scheme_str() == Some("http") && uri.query().is_none();
        if !url.parse().is_ok_and(usable) || url.contains('#') {
            return Err(Error::BadCall(format!("{url:?} is not a URL like http://127.0.0.1:7450")));
        }
        let config =
            Agent::config_builder().proxy(None).http_status_as_error(false).max_redirects(0);
        Ok(Self { url: url.into(), agent: config.build().into(), timeout: DEFAULT_TIMEOUT })
    }

    /// The same client with another limit on each call: 40 seconds by default, at most a day.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_TIMEOUT), ..self }
    }

    /// The service's `host:port`.
    pub fn address(&self) -> String {
        let uri: Uri = self.url.parse().unwrap_or_default();
        format!("{}:{}", uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(80))
    }

    /// Registers a node, or replaces its topology.
    pub fn register_node(&self, name: &str, topology: &Topology) -> Result<RegisteredNode, Error> {
        self.json(self.request(Method::PUT, &format!("nodes/{}", escaped(name))), topology)
    }

    /// A node as it stands.
    pub fn node(&self, name: &str) -> Result<Node, Error> {
        self.bodiless(Method::GET, &format!("nodes/{}", escaped(name)))
    }

    /// A page of nodes: the first, or the one that an earlier page's `next` names.
    pub fn nodes(&self, cursor: Option<&str>) -> Result<NodePage, Error> {
        self.page("nodes", cursor)
    }

    /// Labels, cordons, drains or opens a node.
    pub fn change_node(&self, name: &str, change: &NodeChange) -> Result<Node, Error> {
        self.json(self.request(Method::PATCH, &format!("nodes/{}", escaped(name))), change)
    }

    /// The queues as they stand.
    pub fn queues(&self) -> Result<QueueList, Error> {
        self.bodiless(Method::GET, "queues")
    }

    /// Replaces the queues with those of a YAML file. If it is refused, the old ones stay.
    pub fn set_queues(&self, file: &[u8]) -> Result<QueueList, Error> {
        self.parse(&self.send(self.request(Method::PUT, "queues"), file.into())?)
    }

    /// Replaces the domains with those of a YAML file or of Slurm's `topology.conf`.
    pub fn set_domains(&self, file: &[u8]) -> Result<LoadedDomains, Error> {
        self.parse(&self.send(self.request(Method::PUT, "domains"), file.into())?)
    }

    /// Removes a node, none of whose GPUs may be allocated.
    pub fn remove_node(&self, name: &str) -> Result<(), Error> {
        self.send(self.request(Method::DELETE, &format!("nodes/{}", escaped(name))), Vec::new())
            .map(drop)
    }

    /// Asks for GPUs. A repeat with the same `idempotency_key` gets the same allocation.
    pub fn allocate(
        &self,
        request: &AllocationRequest,
        idempotency_key: Option<&str>,
    ) -> Result<Allocation, Error> {
        let head = self.request(Method::POST, "allocations");
        self.json(
            idempotency_key.into_iter().fold(head, |head, key| head.header("Idempotency-Key", key)),
            request,
        )
    }

    /// What [`Self::allocate`] would answer now, with its explanation. Nothing is allocated.
    pub fn dry_run(&self, request: &AllocationRequest) -> Result<Allocation, Error> {
        self.json(self.request(Method::POST, "allocations?dry_run=true"), request)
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
        self.send(self.request(Method::DELETE, &format!("allocations/{}", escaped(id))), Vec::new())
            .map(drop)
    }

    /// One round of a rendezvous. `tightknit-collectives` runs the rounds for you.
    pub fn join(&self, clique: &str, request: &JoinRequest) -> Result<JoinReply, Error> {
        self.json(self.request(Method::POST, &format!("cliques/{}/join", escaped(clique))), request)
    }

    fn request(&self, method: Method, path: &str) -> request::Builder {
        Request::builder().method(method).uri(format!("{}/v1/{path}", self.url))
    }

    fn page<T: DeserializeOwned>(&self, list: &str, cursor: Option<&str>) -> Result<T, Error> {
        let query = cursor.map(|cursor| format!("?cursor={}", escaped(cursor)));
        self.bodiless(Method::GET, &format!("{list}{}", query.unwrap_or_default()))
    }

    fn bodiless<T: DeserializeOwned>(&self, method: Method, path: &str) -> Result<T, Error> {
        self.parse(&self.send(self.request(method, path), Vec::new())?)
    }

    fn json<T: DeserializeOwned>(
        &self,
        head: request::Builder,
        body: &impl Serialize,
    ) -> Result<T, Error> {
        let body = serde_json::to_vec(body).expect("wire types have only string keys");
        self.parse(&self.send(head.header("Content-Type", "application/json"), body)?)
    }

    fn parse<T: DeserializeOwned>(&self, reply: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(reply)
            .map_err(|error| Error::BadReply { url: self.url.clone(), cause: error.to_string() })
    }

    fn send(&self, head: request::Builder, body: Vec<u8>) -> Result<Vec<u8>, Error> {
        let request = head
            .body(body)
            .map_err(|error| Error::BadCall(format!("cannot send this call: {error}")))?;
        let request =
            self.agent.configure_request(request).timeout_global(Some(self.timeout)).build();
        let unreachable = |error: ureq::Error| Error::Unreachable {
            url: self.url.clone(),
            cause: error.to_string(),
        };
        let mut response = self.agent.run(request).map_err(unreachable)?;
        let status = response.status();
        let reply = response
            .body_mut()
            .with_config()
            .limit(MAX_REPLY_BYTES)
            .read_to_vec()
            .map_err(unreachable)?;
        if status.is_success() {
            return Ok(reply);
        }
        // A proxy on the way may answer with a page of its own.
        let mut problem: Problem = serde_json::from_slice(&reply).unwrap_or_default();
        problem.status = status.as_u16();
        if problem.detail.is_empty() {
            problem.detail = format!("{} gave no reason", self.url);
        }
        Err(Error::Refused(problem))
    }
}

/// Percent-encodes all that could end a path segment or a query value.
fn escaped(text: &str) -> impl std::fmt::Display {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    percent_encoding::utf8_percent_encode(text, RESERVED)
}
