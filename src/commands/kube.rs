use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use tightknit_api::TlsConfig;
use tightknit_kubernetes::{Controller, DevicePlugin, Error, Exposure, Kubelet};
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::Failure;
use crate::input::WeightsArg;
use crate::node::{AccessArgs, GpuArgs, NameArg};
use crate::output::{self, LogArgs};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Hand this node's GPUs to its kubelet, each pod the cheapest set; with --service, report who has which
    DevicePlugin(PluginArgs),
    /// Run the scheduler extender, the admission webhooks and the gangs
    Controller(ControllerArgs),
    /// Take our scheduling gate from every pod, as an uninstall must
    Ungate,
}

#[derive(clap::Args)]
pub struct ResourceArg {
    /// The name under which pods ask for GPUs
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpu", value_parser = resource_name)]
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
    #[arg(long, value_name = "KIND", num_args = 0..=1, default_missing_value = "nvidia.com/gpu", value_parser = resource_name)]
    cdi: Option<String>,
    /// Also pass /dev/nvidia*, as the kubelet's static CPU manager needs
    #[arg(long)]
    device_nodes: bool,
    /// Give every GPU container these IMEX channels, as NVLink between nodes needs [default: none]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    imex_channels: Vec<u16>,
    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    node: NameArg,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(clap::Args)]
pub struct ControllerArgs {
    /// Where kube-scheduler calls the extender; off loopback it needs --client-ca
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7451", value_parser = super::serve::resolve)]
    listen: SocketAddr,
    /// Where the API server calls the webhooks, and probes call /healthz and /readyz [default: nowhere]
    #[arg(long, value_name = "ADDRESS", value_parser = super::serve::resolve)]
    webhook_listen: Option<SocketAddr>,
    /// Serve HTTPS with this certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Let only clients with a certificate from this authority call the extender
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    client_ca: Option<PathBuf>,
    /// Delete a gang that is not wholly bound this long after its grant
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(10..=86_400))]
    bind_seconds: u32,
    /// Put every pod with GPUs in the queue that has its namespace's name
    #[arg(long)]
    queue_by_namespace: bool,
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

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Settings(_) => Self::bad_input(error),
            Error::Gpus(error) => error.into(),
            _ => Self::failed(error),
        }
    }
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::DevicePlugin(args) => {
            args.log.start();
            let client = args.access.service.is_some().then(|| args.access.client()).transpose()?;
            let plugin = DevicePlugin {
                kubelet: args.kubelet.kubelet(),
                gpus: args.gpus.gpus()?,
                weights: args.weights.load()?,
                exposure: Exposure {
                    cdi_kind: args.cdi,
                    device_nodes: args.device_nodes,
                    imex_channels: args.imex_channels,
                },
                service: client.map(|client| (client, args.node.name())),
            };
            until_stopped(plugin.run())
        }
        Command::Controller(args) => {
            args.log.start();
            let mut tls =
                args.tls_cert.zip(args.tls_key).map(|(cert, key)| TlsConfig::new(cert, key));
            tls.iter_mut().for_each(|tls| tls.client_ca_file.clone_from(&args.client_ca));
            let controller = Controller {
                service: args.access.client()?,
                resource: args.name.resource,
                extender: args.listen,
                webhooks: args.webhook_listen,
                tls,
                bind_time: Duration::from_secs(args.bind_seconds.into()),
                queue_by_namespace: args.queue_by_namespace,
            };
            until_stopped(controller.run())
        }
        Command::Ungate => {
            let count = block_on(tightknit_kubernetes::ungate_all())?;
            output::line(format_args!("ungated {}", output::counted(count, "pod")))
        }
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Failure> {
    // A node has hundreds of cores, and this has little to do.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(Failure::failed)?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(outcome?)
}

pub fn until_stopped(work: impl Future<Output = Result<Infallible, Error>>) -> Result<(), Failure> {
    block_on(async {
        let catch = |kind| signal(kind).map_err(|error| Error::Failed(error.to_string()));
        let (mut terminate, mut interrupt) =
            (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
        tokio::select! {
            Err(error) = work => Err(error),
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    })
}

fn resource_name(name: &str) -> Result<String, &'static str> {
    let is_part = |part: &str| {
        (1..=253).contains(&part.len())
            && part.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
    };
    let is_sound =
        name.split_once('/').is_some_and(|(domain, kind)| is_part(domain) && is_part(kind));
    is_sound.then(|| name.into()).ok_or("give a domain and a name, as in nvidia.com/gpu")
}
