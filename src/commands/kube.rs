//! `tightknit kube`: the flags of the device plugin and of the controller.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use tightknit_api::TlsConfig;
use tightknit_kubernetes::{
    Controller, DevicePlugin, DraFallback, DraNode, Error, Exposure, Kubelet, MigStrategy, Sharing,
};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::kube_check;
use crate::args::{AccessArgs, DomainLabelsArg, GpuArgs, NodeNameArg, WeightsArg, parse_address};
use crate::failure::Failure;
use crate::logging::LogArgs;
use crate::output;

/// A GPU node has hundreds of cores, and these commands have little to do.
const WORKER_THREADS: usize = 2;
/// The longest domain or name in a resource's name.
const MAX_NAME_PART_BYTES: usize = 253;
/// With more, the list of a large node's devices could pass the kubelet's limit on a message.
const MAX_REPLICAS: usize = 256;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Name what will not work on this cluster, before or after an install, and the value that
    /// mends it
    Check(kube_check::Args),
    /// Offer this node's GPUs to its kubelet, and give each pod the best-connected set; with --service, report who
    /// has which
    DevicePlugin(PluginArgs),
    /// Run the scheduler extender, the admission webhooks and the gangs
    Controller(ControllerArgs),
    /// Report this node's links, faults and tenants, beside NVIDIA's DRA driver
    DraNode(DraNodeArgs),
    /// While the controller is down, leave the pods with claims to kube-scheduler's first fit
    DraFallback(FallbackArgs),
    /// Remove our scheduling gate from every pod, before an uninstall
    Ungate,
}

#[derive(clap::Args)]
pub struct ResourceArg {
    /// The name under which pods ask for GPUs
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpu")]
    #[arg(value_parser = parse_resource_name)]
    resource: String,
}

#[derive(clap::Args)]
pub struct KubeletArgs {
    /// The kubelet's root folder
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    #[command(flatten)]
    name: ResourceArg,
}

#[derive(clap::Args)]
pub struct PluginArgs {
    #[command(flatten)]
    kubelet: KubeletArgs,
    /// Name the GPUs as CDI devices of this kind, and not in NVIDIA_VISIBLE_DEVICES
    #[arg(long, value_name = "KIND", num_args = 0..=1, default_missing_value = "nvidia.com/gpu")]
    #[arg(value_parser = parse_resource_name)]
    cdi: Option<String>,
    /// Also pass /dev/nvidia*, as the kubelet's static CPU manager needs
    #[arg(long)]
    device_nodes: bool,
    /// The host's folder whose dev/ has those files, such as the root of a driver container
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = parse_absolute_path)]
    dev_root: String,
    /// Give every GPU container these IMEX channels, as NVLink between nodes needs [default: none]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    imex_channels: Vec<u16>,
    #[command(flatten)]
    sharing: SharingArgs,
    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    node: NodeNameArg,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(clap::Args)]
struct SharingArgs {
    /// How to offer MIG instances: not at all, in place of GPUs, or under a name for each profile
    #[arg(long, value_name = "STRATEGY", default_value = "none")]
    #[arg(value_parser = ["none", "single", "mixed"])]
    mig_strategy: String,
    /// Offer each device of a resource so many times, as in nvidia.com/gpu=4; may be repeated
    #[arg(long, value_name = "NAME=REPLICAS", value_parser = parse_replicas)]
    time_slicing: Vec<(String, usize)>,
    /// Add .shared to the name of each time-sliced resource
    #[arg(long)]
    rename_shared: bool,
    /// Fail a container that asks for more than one replica
    #[arg(long)]
    fail_requests_greater_than_one: bool,
    /// Whether a replica goes to the fullest device that has one left, or to the emptiest
    #[arg(long, value_name = "POLICY", default_value = "packed")]
    #[arg(value_parser = ["packed", "distributed"])]
    replica_policy: String,
}

#[derive(clap::Args)]
pub struct DraNodeArgs {
    #[command(flatten)]
    kubelet: KubeletArgs,
    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    node: NodeNameArg,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(clap::Args)]
pub struct FallbackArgs {
    /// The controller's Deployment, in this pod's namespace
    #[arg(long, value_name = "NAME", default_value = "tightknit-controller")]
    deployment: String,
    /// How long it may have no ready pod
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=86_400))]
    after_seconds: u32,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(clap::Args)]
pub struct ControllerArgs {
    /// Where kube-scheduler calls the extender; off loopback it needs --client-ca
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7451")]
    #[arg(value_parser = parse_address)]
    listen: SocketAddr,
    /// Where the API server calls the webhooks, and probes call /healthz and /readyz
    /// [default: nowhere]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    webhook_listen: Option<SocketAddr>,
    /// Serve HTTPS with this certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Let only clients with a certificate from this authority call the extender
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    client_ca: Option<PathBuf>,
    /// Delete a gang that is not wholly bound this long after its grant
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    #[arg(value_parser = clap::value_parser!(u32).range(10..=86_400))]
    bind_seconds: u32,
    /// Put every pod with GPUs in the queue that has its namespace's name
    #[arg(long)]
    queue_by_namespace: bool,
    /// Choose the GPUs of ResourceClaims to NVIDIA's DRA driver; needs Kubernetes 1.34
    #[arg(long)]
    dra: bool,
    #[command(flatten)]
    labels: DomainLabelsArg,
    #[command(flatten)]
    name: ResourceArg,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    log: LogArgs,
}

impl KubeletArgs {
    pub fn kubelet(self) -> Kubelet {
        Kubelet { folder: self.kubelet_dir, resource: self.name.resource }
    }
}

impl SharingArgs {
    fn sharing(self) -> Sharing {
        let mig_strategy = match self.mig_strategy.as_str() {
            "single" => MigStrategy::Single,
            "mixed" => MigStrategy::Mixed,
            _ => MigStrategy::None,
        };
        Sharing {
            mig_strategy,
            replicas: self.time_slicing.into_iter().collect(),
            renames_shared: self.rename_shared,
            refuses_several_replicas: self.fail_requests_greater_than_one,
            spreads_replicas: self.replica_policy == "distributed",
        }
    }
}

impl ControllerArgs {
    fn tls(&self) -> Option<TlsConfig> {
        let mut tls = TlsConfig::new(self.tls_cert.clone()?, self.tls_key.clone()?);
        tls.client_ca_file = self.client_ca.clone();
        Some(tls)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Settings(_) => Self::bad_input(error),
            Error::Failed(_) => Self::failed(error),
            Error::Gpus(error) => error.into(),
        }
    }
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Check(args) => kube_check::run(args),
        Command::DevicePlugin(args) => run_device_plugin(args),
        Command::Controller(args) => run_controller(args),
        Command::DraNode(args) => run_dra_node(args),
        Command::DraFallback(args) => run_dra_fallback(args),
        Command::Ungate => {
            let count = block_on(tightknit_kubernetes::ungate_all())?;
            output::line(format_args!("ungated {}", output::counted(count, "pod")))
        }
    }
}

fn run_device_plugin(args: PluginArgs) -> Result<(), Failure> {
    args.log.start();
    let service = if args.access.service.is_some() { Some(args.access.client()?) } else { None };
    let plugin = DevicePlugin {
        kubelet: args.kubelet.kubelet(),
        gpus: args.gpus.gpus()?,
        weights: args.weights.load()?,
        exposure: Exposure {
            cdi_kind: args.cdi,
            device_nodes: args.device_nodes,
            dev_root: args.dev_root,
            imex_channels: args.imex_channels,
        },
        sharing: args.sharing.sharing(),
        service,
        node_name: args.node.name(),
    };
    run_until_signal(plugin.run())
}

fn run_dra_node(args: DraNodeArgs) -> Result<(), Failure> {
    args.log.start();
    let node = DraNode {
        service: args.access.client()?,
        kubelet: args.kubelet.kubelet(),
        gpus: args.gpus.gpus()?,
        weights: args.weights.load()?,
        node_name: args.node.name(),
    };
    run_until_signal(node.run())
}

fn run_dra_fallback(args: FallbackArgs) -> Result<(), Failure> {
    args.log.start();
    let patience = Duration::from_secs(args.after_seconds.into());
    run_until_signal(DraFallback { deployment: args.deployment, patience }.run())
}

fn run_controller(args: ControllerArgs) -> Result<(), Failure> {
    args.log.start();
    let controller = Controller {
        service: args.access.client()?,
        tls: args.tls(),
        resource: args.name.resource,
        extender: args.listen,
        webhooks: args.webhook_listen,
        bind_timeout: Duration::from_secs(args.bind_seconds.into()),
        queue_by_namespace: args.queue_by_namespace,
        domain_labels: args.labels.domain_labels,
        dra: args.dra,
    };
    run_until_signal(controller.run())
}

/// Runs `work` on a runtime of its own, and does not wait for tasks that outlast it.
pub fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKER_THREADS)
        .enable_all()
        .build()
        .map_err(Failure::failed)?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(outcome?)
}

/// Runs `work` until it fails, or until SIGTERM or SIGINT.
pub fn run_until_signal(
    work: impl Future<Output = Result<Infallible, Error>>,
) -> Result<(), Failure> {
    block_on(async {
        let mut terminate = catch_signal(SignalKind::terminate())?;
        let mut interrupt = catch_signal(SignalKind::interrupt())?;
        tokio::select! {
            Err(error) = work => Err(error),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    })
}

fn catch_signal(kind: SignalKind) -> Result<Signal, Error> {
    signal(kind).map_err(|error| Error::Failed(error.to_string()))
}

fn parse_absolute_path(text: &str) -> Result<String, &'static str> {
    if text.starts_with('/') { Ok(text.into()) } else { Err("give a path that starts with /") }
}

fn parse_resource_name(text: &str) -> Result<String, &'static str> {
    match text.split_once('/') {
        Some((domain, name)) if is_name_part(domain) && is_name_part(name) => Ok(text.into()),
        _ => Err("give a domain and a name, as in nvidia.com/gpu"),
    }
}

fn parse_replicas(text: &str) -> Result<(String, usize), String> {
    let hint = format!("give a resource and 2 to {MAX_REPLICAS} replicas, as in nvidia.com/gpu=4");
    let Some((name, replicas)) = text.split_once('=') else { return Err(hint) };
    match replicas.parse() {
        Ok(replicas @ 2..=MAX_REPLICAS) => Ok((parse_resource_name(name)?, replicas)),
        _ => Err(hint),
    }
}

fn is_name_part(part: &str) -> bool {
    (1..=MAX_NAME_PART_BYTES).contains(&part.len())
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}
