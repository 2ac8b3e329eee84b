use std::net::Ipv4Addr;

use tightknit_agent::{Eligibility, Exclusion};
use tightknit_api::shared::Demo;
use tightknit_api::{Config, Server, Storage};
use tightknit_client::Allocation;
use tightknit_scheduler::{GpuSet, Request, Solver};
use tightknit_topology::{Error, Reading, Topology};
use tokio::runtime::Runtime;

use super::local_service::{LocalService, verify_ranks};
use crate::failure::Failure;
use crate::input::{self, Source};
use crate::output::{self, counted, line};
use crate::sets::{link_summary, ratio};

#[derive(clap::Args)]
#[command(
    after_help = "Without FILE and without GPUs, it uses a simulated 8-GPU NVLink mesh. A FILE's GPUs are simulated too."
)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// How many GPUs the job takes [default: 4, or fewer on a small machine]
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    gpus: Option<usize>,
    /// Serve the web page on a simulated cluster with jobs coming and going, until interrupted
    #[arg(long, conflicts_with_all = ["file", "p2p", "weights", "gpus"])]
    serve: bool,
    /// How many nodes that cluster has
    #[arg(long, value_name = "N", requires = "serve", default_value_t = 48, value_parser = clap::value_parser!(u16).range(8..=12_500))]
    nodes: u16,
    /// The loopback port to serve on; 0 takes any that is free
    #[arg(long, requires = "serve", default_value_t = 7450)]
    port: u16,
}

pub fn run(args: Args) -> Result<(), Failure> {
    output::start_logging("warn");
    if args.serve {
        return Runtime::new().map_err(Failure::failed)?.block_on(serve(args.nodes, args.port));
    }
    let reading = machine(&args.source)?;
    let topology = &reading.topology;
    let solver = Solver::new(topology);
    // The demo's simulated GPUs are nobody else's, so nothing keeps it off them.
    let mut exclusions = Vec::new();
    let mut eligible = solver.gpus();
    if !topology.is_simulated() {
        input::warn_of_visible_gpus(topology);
        exclusions = Eligibility::of(&reading).exclusions(topology);
        eligible = Eligibility::of(&reading).eligible(topology);
    }
    let count = topology.gpu_count();
    let usable = (solver.usable_gpus() & eligible).len();
    let gpus = args.gpus.unwrap_or(if usable > 4 { 4 } else { usable.clamp(1, 2) });
    if let Err(error) = solver.place(&Request::new(gpus, eligible)) {
        let mut failure = Failure::from(error);
        failure.message += &Exclusion::explain(&exclusions);
        return Err(failure);
    }

    let service = LocalService::start(topology)?;
    service.exclude(&exclusions)?;
    line(format!("1. Started the service at {}", service.url))?;
    let origin = match (&args.source.file, topology.is_simulated()) {
        (Some(_), _) => format!("{} from your file", counted(count, "simulated GPU")),
        (None, true) => {
            "a simulated 8-GPU NVLink mesh, since this machine shows no usable GPU".into()
        }
        (None, false) => format!("this machine's {}", counted(count, "GPU")),
    };
    line(format!("2. Registered {origin}\n"))?;
    for row in topology.to_table().lines() {
        line(format!("   {row}").trim_end())?;
    }

    // On an empty machine any scheduler looks good.
    let earlier = (gpus < usable).then(|| service.allocate(1)).transpose()?;
    let busy = earlier.as_ref().map_or(GpuSet::EMPTY, granted_gpus);
    let grant = service.allocate(gpus)?;
    let context = if busy.is_empty() {
        String::new()
    } else {
        format!(", while an earlier job holds GPU {busy}")
    };
    line(format!("\n3. Allocated {} over REST{context}", counted(gpus, "GPU")))?;
    let chosen = granted_gpus(&grant);
    let first_fit = solver.explain(&Request::new(gpus, eligible - busy))?.first_fit.gpus;
    for (name, set) in [("Tightknit", chosen), ("First fit", first_fit)] {
        let (cost, links) = (solver.cost(set), link_summary(topology, set));
        line(format!(
            "   {name}: GPUs {set}  links {links}  cost {cost}{}",
            ratio(cost, solver.cost(chosen))
        ))?;
    }

    let reports = verify_ranks(&grant.containers[0], "auto", &[])?;
    let mut reports =
        Vec::from_iter(reports.into_iter().map(|report| report.allreduce).zip(chosen.iter()));
    reports.sort_by_key(|(report, _)| report.rank);
    let carrier = if reports[0].0.transport == "nccl" { "NCCL" } else { "shared memory" };
    line(format!(
        "4. Ran an allreduce of {} values over {carrier}, a process for each rank",
        reports[0].0.values
    ))?;
    let simulated = if topology.is_simulated() { "simulated " } else { "" };
    for (report, gpu) in reports {
        line(format!(
            "   rank {} on {simulated}GPU {gpu}: first sum {}, all verified",
            report.rank, report.first_sum
        ))?;
    }

    for allocation in earlier.iter().chain([&grant]) {
        service.client.release(&allocation.id).map_err(Failure::failed)?;
    }
    match service.client.allocations(None).map_err(Failure::failed)?.items.len() {
        0 => line("5. Released the GPUs; nothing is left behind"),
        left => {
            Err(Failure::failed(format!("{} outlived the release", counted(left, "allocation"))))
        }
    }
}

async fn serve(nodes: u16, port: u16) -> Result<(), Failure> {
    let config = Config::new((Ipv4Addr::LOCALHOST, port).into(), Storage::Memory);
    let server = Server::start(config)
        .await
        .map_err(|error| Failure::bad_input(error.to_string().replace("--listen", "--port")))?;
    line(format!(
        "Simulating {nodes} nodes and their jobs; nothing is stored, and no GPU is used"
    ))?;
    let demo = Demo::start(&server, nodes.into()).await.map_err(Failure::failed)?;
    let stop = super::serve::stop_signal()?;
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

fn machine(source: &Source) -> Result<Reading, Failure> {
    if source.file.is_some() {
        return Ok(source.read()?.topology.into_simulated().into());
    }
    let reading = match tightknit_topology::discover() {
        Ok(reading) if has_usable_gpu(&reading) => reading,
        Ok(reading) => {
            input::warn(&reading.warnings);
            Topology::simulated_mesh().into()
        }
        Err(Error::NoGpus(_)) => Topology::simulated_mesh().into(),
        Err(error) => {
            output::remark("warning", error);
            Topology::simulated_mesh().into()
        }
    };
    source.refine(reading)
}

fn has_usable_gpu(reading: &Reading) -> bool {
    let eligible = Eligibility::of(reading).eligible(&reading.topology);
    !(Solver::new(&reading.topology).usable_gpus() & eligible).is_empty()
}

fn granted_gpus(grant: &Allocation) -> GpuSet {
    let indices = grant.containers.iter().flat_map(|container| container.gpus.iter().copied());
    GpuSet::from_indices(indices).expect("the service grants only GPUs that exist")
}
