//! `tightknit demo`: follows one request from a topology to a verified allreduce, or serves the
//! web page on a simulated cluster.

use std::net::Ipv4Addr;

use tightknit_agent::{Eligibility, Exclusion, VisibleGpus};
use tightknit_api::shared::Demo;
use tightknit_api::{Config, Server, Storage};
use tightknit_client::Allocation;
use tightknit_scheduler::shared::VersusIdeal;
use tightknit_scheduler::{GpuSet, Request, Solver};
use tightknit_topology::{Error, Reading, Topology};

use super::local_ranks::verify_ranks;
use super::local_service::LocalService;
use crate::args::TopologyArgs;
use crate::failure::Failure;
use crate::output::{self, counted, gpu_noun, line};
use crate::set_text::link_summary;
use crate::{logging, process};

#[derive(clap::Args)]
#[command(after_help = "Without FILE and without GPUs, it uses a simulated 8-GPU NVLink mesh. \
                  A FILE's GPUs are simulated too.")]
pub struct Args {
    #[command(flatten)]
    topology: TopologyArgs,
    /// How many GPUs the job takes [default: 4, or fewer on a small machine]
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    gpus: Option<usize>,
    /// Serve the web page on a simulated cluster with jobs coming and going, until interrupted
    #[arg(long, conflicts_with_all = ["file", "p2p", "weights", "gpus"])]
    serve: bool,
    /// How many nodes that cluster has
    #[arg(long, value_name = "N", requires = "serve", default_value_t = 48)]
    #[arg(value_parser = clap::value_parser!(u16).range(8..=12_500))]
    nodes: u16,
    /// The loopback port to serve on; 0 takes any that is free
    #[arg(long, requires = "serve", default_value_t = 7450)]
    port: u16,
}

pub fn run(args: Args) -> Result<(), Failure> {
    logging::start_for_warnings();
    if args.serve {
        let runtime = crate::runtime::for_service()?;
        return runtime.block_on(serve_simulated_cluster(args.nodes, args.port));
    }
    let machine = Machine::new(read_machine(&args.topology)?);
    let gpus = args.gpus.unwrap_or(machine.default_job_size());
    machine.check_fit(gpus)?;

    let service = LocalService::start(&machine.topology)?;
    service.exclude(&machine.exclusions)?;
    line(format!("1. Started the service at {}", service.url))?;
    print_registration(&machine.topology, args.topology.file.is_some())?;

    // An earlier job takes one GPU, since any scheduler looks good on an empty machine.
    let earlier = if gpus < machine.usable_count() { Some(service.allocate(1)?) } else { None };
    let busy = earlier.as_ref().map_or(GpuSet::EMPTY, granted_gpus);
    let grant = service.allocate(gpus)?;
    print_placement(&machine, granted_gpus(&grant), busy)?;

    run_allreduce(&grant, machine.topology.is_simulated())?;
    release_all(&service, earlier.iter().chain([&grant]))
}

/// The machine that the demo runs on, and the GPUs that it may take there.
struct Machine {
    topology: Topology,
    solver: Solver,
    eligible: GpuSet,
    /// Why the other GPUs are not eligible.
    exclusions: Vec<Exclusion>,
}

impl Machine {
    fn new(reading: Reading) -> Self {
        let solver = Solver::new(&reading.topology);
        let mut eligible = solver.gpus();
        let mut exclusions = Vec::new();
        // The demo's simulated GPUs are nobody else's, so all of them are eligible.
        if !reading.topology.is_simulated() {
            output::warn_all(&VisibleGpus::inherited(&reading.topology).warnings);
            let eligibility = Eligibility::of(&reading);
            exclusions = eligibility.exclusions(&reading.topology);
            eligible = eligibility.eligible(&reading.topology);
        }
        Self { topology: reading.topology, solver, eligible, exclusions }
    }

    fn usable_count(&self) -> usize {
        (self.solver.usable_gpus() & self.eligible).len()
    }

    fn default_job_size(&self) -> usize {
        match self.usable_count() {
            0..=1 => 1,
            2..=4 => 2,
            _ => 4,
        }
    }

    fn check_fit(&self, gpus: usize) -> Result<(), Failure> {
        if let Err(error) = self.solver.place(&Request::new(gpus, self.eligible)) {
            let mut failure = Failure::from(error);
            failure.message += &Exclusion::explain(&self.exclusions);
            return Err(failure);
        }
        Ok(())
    }
}

/// The file's GPUs as simulated ones, or else this machine's, or else a simulated mesh.
fn read_machine(args: &TopologyArgs) -> Result<Reading, Failure> {
    if args.file.is_some() {
        return Ok(args.read_node()?.topology.into_simulated().into());
    }
    match tightknit_topology::discover() {
        Ok(reading) if has_usable_gpu(&reading) => return args.apply_flags(reading),
        Ok(reading) => output::warn_all(&reading.warnings),
        Err(Error::NoGpus(_)) => {}
        Err(error) => output::warn(error),
    }
    args.apply_flags(Topology::simulated_mesh().into())
}

fn has_usable_gpu(reading: &Reading) -> bool {
    let eligible = Eligibility::of(reading).eligible(&reading.topology);
    let usable = Solver::new(&reading.topology).usable_gpus() & eligible;
    !usable.is_empty()
}

fn print_registration(topology: &Topology, is_from_file: bool) -> Result<(), Failure> {
    let count = topology.gpu_count();
    let origin = if is_from_file {
        format!("{} from your file", counted(count, "simulated GPU"))
    } else if topology.is_simulated() {
        "a simulated 8-GPU NVLink mesh, since this machine shows no usable GPU".into()
    } else {
        format!("this machine's {}", counted(count, "GPU"))
    };
    line(format!("2. Registered {origin}\n"))?;
    for row in topology.to_table().lines() {
        line(format!("   {row}").trim_end())?;
    }
    Ok(())
}

/// Prints the chosen set beside the one that first fit would take.
fn print_placement(machine: &Machine, chosen: GpuSet, busy: GpuSet) -> Result<(), Failure> {
    let mut heading = format!("\n3. Allocated {} over REST", counted(chosen.len(), "GPU"));
    if !busy.is_empty() {
        heading += &format!(", while an earlier job holds GPU {busy}");
    }
    line(heading)?;

    let request = Request::new(chosen.len(), machine.eligible - busy);
    let first_fit = machine.solver.explain(&request)?.first_fit.gpus;
    let ideal_cost = machine.solver.place(&Request::new(chosen.len(), machine.eligible))?.cost;
    for (name, set) in [("Tightknit", chosen), ("First fit", first_fit)] {
        let links = link_summary(&machine.topology, set);
        let cost = VersusIdeal::by_cost(machine.solver.cost(set), ideal_cost, request.policy);
        line(format!("   {name}: GPUs {set}  links {links}  cost {cost}"))?;
    }
    Ok(())
}

fn run_allreduce(grant: &Allocation, is_simulated: bool) -> Result<(), Failure> {
    let reports = verify_ranks(&grant.containers[0], "auto", &[])?;
    let first = &reports[0].allreduce;
    let transport = if first.transport == "nccl" { "NCCL" } else { "shared memory" };
    line(format!(
        "4. Ran an allreduce of {} values over {transport}, a process for each rank",
        first.values
    ))?;

    // The reports are in the order of the GPUs, which need not be that of the ranks.
    let mut by_rank: Vec<_> = reports.iter().zip(granted_gpus(grant).iter()).collect();
    by_rank.sort_by_key(|(report, _)| report.allreduce.rank);
    for (report, gpu) in by_rank {
        line(format!(
            "   rank {} on {} {gpu}: first sum {}, all verified",
            report.allreduce.rank,
            gpu_noun(is_simulated),
            report.allreduce.first_sum
        ))?;
    }
    Ok(())
}

fn release_all<'a>(
    service: &LocalService,
    allocations: impl Iterator<Item = &'a Allocation>,
) -> Result<(), Failure> {
    for allocation in allocations {
        service.client.release(&allocation.id).map_err(Failure::failed)?;
    }
    let left = service.client.allocations(None).map_err(Failure::failed)?.items.len();
    if left > 0 {
        let problem = format!("{} outlived the release", counted(left, "allocation"));
        return Err(Failure::failed(problem));
    }
    line("5. Released the GPUs; nothing is left behind")
}

fn granted_gpus(grant: &Allocation) -> GpuSet {
    let indices = grant.containers.iter().flat_map(|container| container.gpus.iter().copied());
    GpuSet::from_indices(indices).expect("the service grants only GPUs that exist")
}

async fn serve_simulated_cluster(nodes: u16, port: u16) -> Result<(), Failure> {
    let config = Config::new((Ipv4Addr::LOCALHOST, port).into(), Storage::Memory);
    // The service's errors name the flag of `serve`.
    let server = Server::start(config)
        .await
        .map_err(|error| Failure::bad_input(error.to_string().replace("--listen", "--port")))?;
    line(format!(
        "Simulating {nodes} nodes and their jobs; nothing is stored, and no GPU is used"
    ))?;
    let demo = Demo::start(&server, nodes.into()).await.map_err(Failure::failed)?;
    let stop = process::stop_signal()?;
    line(format!("Open http://{}/ in a browser; Ctrl-C ends the demo", server.address()))?;

    // The simulation ends first, or it would take the service's stopping for a failure.
    let mut outcome = Ok(());
    let simulation = async {
        tokio::select! {
            () = stop => {}
            cause = demo.run() => outcome = Err(Failure::failed(cause)),
        }
    };
    server.run(simulation).await.map_err(Failure::failed)?;
    outcome
}
