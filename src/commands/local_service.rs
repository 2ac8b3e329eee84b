//! A private service for one command, and the ranks that check its grants.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};

use std::time::Duration;

use tightknit_agent::{Exclusion, LastOutput};
use tightknit_api::{Config, Server, Storage};
use tightknit_client::{Access, Allocation, AllocationRequest, Client, Container, Fault, env};
use tightknit_topology::Topology;
use tokio::runtime::Runtime;

use super::rank::Report;
use crate::failure::Failure;

const NODE: &str = "local";
/// NCCL can take most of a minute to start on a large machine. A rank gives up first, since it
/// can name the cause.
const RANK_TIMEOUT: Duration = Duration::from_secs(120);
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(480);

/// Listens on a free loopback port and keeps its store in memory, so nothing outlives it.
pub struct LocalService {
    pub url: String,
    pub client: Client,
    _runtime: Runtime,
}

impl LocalService {
    pub fn start(node: &Topology) -> Result<Self, Failure> {
        let runtime = Runtime::new().map_err(Failure::failed)?;
        let config = Config::new(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), Storage::Memory);
        let server = runtime.block_on(Server::start(config)).map_err(Failure::failed)?;
        let url = format!("http://{}", server.address());
        runtime.spawn(server.run(std::future::pending()));
        let client = Client::with_access(&url, Access::default()).map_err(Failure::failed)?;
        client.register_node(NODE, node).map_err(Failure::failed)?;
        Ok(Self { url, client, _runtime: runtime })
    }

    /// Keeps the service from granting these GPUs, as an agent does with faulty ones.
    pub fn exclude(&self, exclusions: &[Exclusion]) -> Result<(), Failure> {
        if exclusions.is_empty() {
            return Ok(());
        }
        let mut report = tightknit_client::Report::default();
        report.instance = NODE.into();
        for Exclusion { gpus, cause } in exclusions {
            report.faults.extend(gpus.iter().map(|gpu| Fault::new(gpu, format!("{cause} it"))));
        }
        self.client.report(NODE, &report).map_err(Failure::failed)
    }

    pub fn allocate(&self, gpus: usize) -> Result<Allocation, Failure> {
        self.client.allocate(&AllocationRequest::new(gpus), None).map_err(Failure::failed)
    }
}

/// Runs `tightknit rank` with `arguments` for each GPU of `container` over `transport`, and checks
/// what each reports. The reports are by local index.
pub fn verify_ranks(
    container: &Container,
    transport: &str,
    arguments: &[&str],
) -> Result<Vec<Report>, Failure> {
    let started = Cell::new(0);
    let command = || {
        let mut command = super::this_program("rank");
        command.args(arguments).env(env::TRANSPORT, transport);
        command.env(env::TIMEOUT_SECONDS, RANK_TIMEOUT.as_secs().to_string());
        // NCCL lets ranks share a GPU if it takes them to be on different hosts.
        if container.env.contains_key(env::CUDA_DEVICE) {
            command.env("NCCL_HOSTID", format!("tightknit-{}", started.replace(started.get() + 1)));
        }
        command
    };
    let outputs =
        tightknit_agent::run_ranks(container, command, LAUNCH_TIMEOUT).map_err(Failure::failed)?;
    let check = |(output, rank): (&String, &str)| {
        let report = super::report_in::<Report>(output);
        let right = |Report { allreduce: report, .. }: &Report| {
            report.verified && report.rank.to_string() == rank && report.size == outputs.len()
        };
        report.filter(right).ok_or_else(|| {
            let output = LastOutput(output.clone());
            Failure::failed(format!("rank {rank} did not report a right result{output}"))
        })
    };
    outputs.iter().zip(container.env[env::RANKS].split(',')).map(check).collect()
}
