//! A private service with one node, which lasts as long as one command.

use std::net::{Ipv4Addr, SocketAddr};

use tightknit_agent::Exclusion;
use tightknit_api::{Config, Server, Storage};
use tightknit_client::{Access, Allocation, AllocationRequest, Client, Fault, Report};
use tightknit_topology::Topology;
use tokio::runtime::Runtime;

use crate::failure::Failure;

const NODE_NAME: &str = "local";

/// The service listens on a free loopback port and keeps its store in memory, so it leaves nothing
/// behind.
pub struct LocalService {
    pub url: String,
    pub client: Client,
    /// Dropping the runtime stops the service.
    _runtime: Runtime,
}

impl LocalService {
    pub fn start(topology: &Topology) -> Result<Self, Failure> {
        let runtime = crate::runtime::for_service()?;
        let config = Config::new(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), Storage::Memory);
        let server = runtime.block_on(Server::start(config)).map_err(Failure::failed)?;
        let url = format!("http://{}", server.address());
        runtime.spawn(server.run(std::future::pending()));

        let client = Client::with_access(&url, Access::default()).map_err(Failure::failed)?;
        client.register_node(NODE_NAME, topology).map_err(Failure::failed)?;
        Ok(Self { url, client, _runtime: runtime })
    }

    /// Keeps the service from granting these GPUs, by reporting them faulty as an agent would.
    pub fn exclude(&self, exclusions: &[Exclusion]) -> Result<(), Failure> {
        if exclusions.is_empty() {
            return Ok(());
        }
        let mut report = Report::default();
        report.instance = NODE_NAME.into();
        for exclusion in exclusions {
            for gpu in exclusion.gpus.iter() {
                report.faults.push(Fault::new(gpu, format!("{} it", exclusion.cause)));
            }
        }
        self.client.report(NODE_NAME, &report).map_err(Failure::failed)
    }

    pub fn allocate(&self, gpus: usize) -> Result<Allocation, Failure> {
        self.client.allocate(&AllocationRequest::new(gpus), None).map_err(Failure::failed)
    }
}
