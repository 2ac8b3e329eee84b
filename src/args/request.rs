//! The flags that say what to ask of the service: those of `allocate`, `submit`, `shell` and `run`.

use tightknit_client::{AllocationRequest, Conditions, Policy};

use super::duration::parse_seconds;
use super::resources::ResourceArgs;
use crate::failure::Failure;
use crate::service;

pub const CONDITION_HELP: &str = "\
A CONDITION is one of these. Repeat the flag, or give a comma-separated list.
  nvlink              NVLink connects each container's GPUs (--require only)
  socket              each container's GPUs share a CPU socket (--require only)
  node, rack, spine   all GPUs are within one of these, or something smaller
  level=nvlink        all GPUs are within one NVLink domain
  model=H100          the model's name has these words; 'A100|H100' takes either
  memory-mib=80000    each GPU has at least this much memory
  near-nic            each GPU reaches a NIC through PCIe switches alone
  not-slow            no node is one that `measure` found slow
  label:NAME=VALUE    the nodes have this label";

#[derive(clap::Args)]
pub struct RequestArgs {
    /// How many GPUs each container has; 0 needs --cpus or --host-memory-mib
    #[arg(long, value_name = "K", default_value_t = 1, allow_negative_numbers = true)]
    #[arg(aliases = ["nproc-per-node", "nproc_per_node"])]
    gpus: usize,
    #[command(flatten)]
    pub resources: ResourceArgs,
    /// How many containers, all or nothing; each sees only its own GPUs
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    containers: usize,
    /// The queue [default: default]
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// The owner [default: the token's name, or else $USER]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Within a queue, a higher priority is served first [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Refuse any placement that does not meet this condition
    #[arg(long, value_name = "CONDITION", value_delimiter = ',')]
    require: Vec<String>,
    /// Prefer a placement that meets this condition
    #[arg(long, value_name = "CONDITION", value_delimiter = ',')]
    prefer: Vec<String>,
    /// Let a gang have GPUs of several models
    #[arg(long)]
    mix_models: bool,
    /// Let a gang have nodes of several zones, if no one zone holds it
    #[arg(long)]
    span_zones: bool,
    /// Use only this node
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Take the best-connected GPUs of each node (pack), or the worst (spread)
    #[arg(long, ignore_case = true, value_parser = ["pack", "spread"], default_value = "pack")]
    policy: String,
    /// Wait this long for the best GPU set that a node can have; then take the best free one
    #[arg(long, value_name = "SECONDS")]
    hold_out_seconds: Option<u32>,
    /// The time limit, such as 30m or 2h; only such a job can backfill [default: the queue's limit]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    time: Option<u32>,
    /// The time limit, in seconds
    #[arg(long, value_name = "SECONDS", conflicts_with = "time")]
    max_run_seconds: Option<u32>,
    /// Release the GPUs unless the lease is renewed within this time
    #[arg(long, value_name = "SECONDS")]
    ttl_seconds: Option<u32>,
}

impl RequestArgs {
    /// The request. It waits only if it holds out.
    pub fn request(&self) -> Result<AllocationRequest, Failure> {
        let mut request = AllocationRequest::new(self.gpus);
        request.containers = Some(self.containers);
        self.resources.add_to(&mut request);
        request.node = self.node.clone();
        request.queue = self.queue.clone();
        request.priority = self.priority;
        request.user = self.user.clone().or_else(service::default_user);
        request.require = parse_conditions("--require", &self.require)?;
        request.prefer = parse_conditions("--prefer", &self.prefer)?;
        if request.prefer.as_ref().is_some_and(|prefer| prefer.links.is_some()) {
            return Err(Failure::bad_input(
                "the best links are always preferred; to prefer one NVLink domain, give level=nvlink",
            ));
        }
        request.mix_models = Some(self.mix_models);
        request.span_zones = self.span_zones.then_some(true);
        if self.policy.eq_ignore_ascii_case("spread") {
            request.policy = Some(Policy::Spread);
        }
        request.wait = Some(self.hold_out_seconds.is_some());
        request.hold_out_seconds = self.hold_out_seconds;
        request.max_run_seconds = self.time.or(self.max_run_seconds);
        request.ttl_seconds = self.ttl_seconds;
        Ok(request)
    }

    /// Whether any flag is given that a run on this machine's own GPUs could not heed.
    pub fn needs_service(&self) -> Result<bool, Failure> {
        let request = self.request()?;
        let mut heeded = AllocationRequest::new(request.gpus);
        heeded.containers = request.containers;
        heeded.user = service::default_user();
        heeded.require = request.require.as_ref().and_then(|require| require.links).map(Into::into);
        heeded.mix_models = request.mix_models;
        heeded.span_zones = request.span_zones;
        heeded.policy = request.policy;
        heeded.wait = Some(false);
        Ok(request != heeded)
    }
}

fn parse_conditions(flag: &str, words: &[String]) -> Result<Option<Conditions>, Failure> {
    if words.is_empty() {
        return Ok(None);
    }
    match tightknit_client::shared::conditions(words.iter().map(String::as_str)) {
        Ok(conditions) => Ok(Some(conditions)),
        Err(problem) => Err(Failure::bad_input(format!("{flag} {problem}"))),
    }
}
