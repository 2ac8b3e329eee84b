//! `tightknit nodes`: lists, adds, changes and removes the service's nodes.

mod table;

pub use table::slow_notes;

use std::path::{Path, PathBuf};

use serde_json::json;
use tightknit_client::shared::all_pages;
use tightknit_client::{Client, Decimal, Node, NodeChange, NodeState};
use tightknit_topology::Topology;
use tightknit_topology::shared::host_names;

use crate::args::{ServiceArgs, TopologyArgs};
use crate::failure::Failure;
use crate::input;
use crate::output::{self, Format, counted};

#[derive(clap::Args)]
#[command(after_help = "NAMES is a name, or a list with ranges such as 'a,gpu[01-16]'.")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    service: ServiceArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show all nodes, or some (the default)
    List { names: Option<String> },
    /// Show the pods and YARN containers that have GPUs
    Tenants { names: Option<String> },
    /// Show what `doctor` finds in the topologies of all nodes
    Doctor,
    /// Register nodes, or replace their topology
    Add {
        names: String,
        #[command(flatten)]
        topology: TopologyArgs,
        /// The GPUs' model, which a pasted matrix does not show
        #[arg(long, value_name = "NAME")]
        model: Option<String>,
        /// Mark the GPUs as simulated
        #[arg(long)]
        simulated: bool,
    },
    /// Set or remove labels
    Label {
        names: String,
        /// NAME=VALUE sets one, and NAME- removes it
        #[arg(value_name = "LABEL", required = true, value_parser = parse_label_change)]
        labels: Vec<LabelChange>,
    },
    /// Set the cores and host memory that jobs may book, in place of what an agent reports
    #[command(group = clap::ArgGroup::new("amounts").required(true).multiple(true))]
    Set {
        names: String,
        /// The cores; 0 goes back to the agent's report
        #[arg(long, value_name = "N", group = "amounts", allow_negative_numbers = true)]
        cpus: Option<Decimal>,
        /// The host memory; 0 goes back to the agent's report
        #[arg(long, value_name = "MIB", group = "amounts", allow_negative_numbers = true)]
        host_memory_mib: Option<u64>,
    },
    /// Stop placing jobs on nodes
    Cordon {
        names: String,
        /// The reason, which the list of nodes shows
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Stop placing jobs on nodes, and give notice to the jobs that run there
    Drain {
        names: String,
        /// How long the jobs have to end [default: 60]
        #[arg(long, value_name = "SECONDS")]
        grace_seconds: Option<u32>,
        /// The reason, which the list of nodes shows
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Place jobs on nodes again
    Uncordon { names: String },
    /// Confirm that only granted jobs run on nodes: frees held-back GPUs, and lifts the hold of a
    /// restore
    Confirm {
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        names: Option<String>,
        /// Every node that is unconfirmed and has no agent
        #[arg(long)]
        all: bool,
        /// Also treat the nodes as if they had never had an agent
        #[arg(long)]
        forget_agent: bool,
    },
    /// Remove nodes on which nothing is allocated
    Remove { names: String },
    /// Replace the racks, spines and NVLink domains
    Domains {
        /// Slurm's topology, the output of ibnetdiscover, or our YAML; `-` is standard input
        file: PathBuf,
    },
}

/// A label to set, or to remove if it has no value.
#[derive(Clone)]
struct LabelChange {
    name: String,
    value: Option<String>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let nodes = Nodes { client: args.service.client()?, format: args.service.format };
    let mut change = NodeChange::default();
    match args.action.unwrap_or(Action::List { names: None }) {
        Action::List { names } => table::print_nodes(&nodes.named_or_all(names)?, nodes.format),
        Action::Tenants { names } => {
            table::print_tenants(&nodes.named_or_all(names)?, nodes.format)
        }
        Action::Doctor => nodes.print_findings(),
        Action::Add { names, topology, model, simulated } => {
            nodes.add(&names, &topology_to_add(&topology, model.as_deref(), simulated)?)
        }
        Action::Label { names, labels } => {
            for label in labels {
                change.labels.insert(label.name, label.value);
            }
            nodes.change(&names, &change)
        }
        Action::Set { names, cpus, host_memory_mib } => {
            change.cpus = cpus;
            change.host_memory_mib = host_memory_mib;
            nodes.change(&names, &change)
        }
        Action::Cordon { names, note } => {
            change.state = Some(NodeState::Cordoned);
            change.note = note;
            nodes.change(&names, &change)
        }
        Action::Drain { names, grace_seconds, note } => {
            change.state = Some(NodeState::Draining);
            change.grace_seconds = grace_seconds;
            change.note = note;
            nodes.change(&names, &change)
        }
        Action::Uncordon { names } => {
            change.state = Some(NodeState::Open);
            nodes.change(&names, &change)
        }
        // clap lets the names be absent only with `--all`.
        Action::Confirm { names, all: _, forget_agent } => {
            let names = match names {
                Some(names) => names,
                None => nodes.unconfirmed_without_agent()?,
            };
            change.confirm = true;
            change.forget_agent = forget_agent;
            nodes.change(&names, &change)
        }
        Action::Remove { names } => nodes.remove(&names),
        Action::Domains { file } => nodes.load_domains(&file),
    }
}

/// The service's nodes, and the format in which to print its answers.
struct Nodes {
    client: Client,
    format: Format,
}

impl Nodes {
    fn all(&self) -> Result<Vec<Node>, Failure> {
        let nodes = all_pages(|cursor| {
            let page = self.client.nodes(cursor)?;
            Ok((page.items, page.next))
        })?;
        Ok(nodes)
    }

    fn print_findings(&self) -> Result<(), Failure> {
        let findings = all_pages(|cursor| {
            let page = self.client.findings(cursor)?;
            Ok((page.items, page.next))
        })?;
        table::print_findings(&findings, self.format)
    }

    fn named_or_all(&self, names: Option<String>) -> Result<Vec<Node>, Failure> {
        match names {
            Some(names) => call_for_each(&names, |name| self.client.node(name)),
            None => self.all(),
        }
    }

    /// The comma-separated names of the nodes that `confirm --all` confirms.
    fn unconfirmed_without_agent(&self) -> Result<String, Failure> {
        let mut names = Vec::new();
        for node in self.all()? {
            if node.unconfirmed && node.agent.is_none() {
                names.push(node.name);
            }
        }
        if names.is_empty() {
            return Err(Failure::failed("no node without an agent is unconfirmed"));
        }
        Ok(names.join(","))
    }

    fn add(&self, names: &str, topology: &Topology) -> Result<(), Failure> {
        let added = call_for_each(names, |name| {
            self.client.register_node(name, topology)?;
            self.client.node(name)
        })?;
        table::print_nodes(&added, self.format)
    }

    fn change(&self, names: &str, change: &NodeChange) -> Result<(), Failure> {
        let changed = call_for_each(names, |name| self.client.change_node(name, change))?;
        table::print_nodes(&changed, self.format)
    }

    fn remove(&self, names: &str) -> Result<(), Failure> {
        let removed = call_for_each(names, |name| {
            self.client.remove_node(name)?;
            Ok(name.to_owned())
        })?;
        match self.format {
            Format::Table => output::line(format!("Removed {}.", counted(removed.len(), "node"))),
            Format::Json => output::json(&json!({"removed": removed})),
        }
    }

    fn load_domains(&self, file: &Path) -> Result<(), Failure> {
        let bytes = input::read(file)?;
        let loaded =
            self.client.set_domains(&bytes).map_err(|error| input::upload_failure(file, error))?;
        output::warn_all(&loaded.warnings);
        match self.format {
            Format::Table => output::line(format!("Loaded {}.", counted(loaded.domains, "domain"))),
            Format::Json => output::json(&loaded),
        }
    }
}

/// Calls the service for each name of a list such as `a,gpu[01-16]`. Stops at the first failure.
fn call_for_each<T>(
    names: &str,
    call: impl Fn(&str) -> Result<T, tightknit_client::Error>,
) -> Result<Vec<T>, Failure> {
    let mut replies = Vec::new();
    for name in host_names(names).map_err(Failure::bad_input)? {
        match call(&name) {
            Ok(reply) => replies.push(reply),
            Err(error) => {
                let context = match replies.len() {
                    0 => format!("node {name}"),
                    done => format!("stopped after {} at node {name}", counted(done, "node")),
                };
                return Err(Failure::from(error).with_context(context));
            }
        }
    }
    Ok(replies)
}

fn topology_to_add(
    args: &TopologyArgs,
    model: Option<&str>,
    is_simulated: bool,
) -> Result<Topology, Failure> {
    let mut topology = args.read_node()?.topology;
    if model.is_some() {
        topology = topology.with_model(model).map_err(Failure::bad_input)?;
    } else if !is_simulated && topology.gpus().any(|gpu| gpu.model.is_none()) {
        output::warn(
            "the GPUs' model is unknown, so a gang may mix them with other unknown ones; \
             give it with --model",
        );
    }
    if is_simulated {
        topology = topology.into_simulated();
    }
    Ok(topology)
}

fn parse_label_change(text: &str) -> Result<LabelChange, &'static str> {
    if let Some((name, value)) = text.split_once('=') {
        return Ok(LabelChange { name: name.into(), value: Some(value.into()) });
    }
    match text.strip_suffix('-') {
        Some(name) => Ok(LabelChange { name: name.into(), value: None }),
        None => Err("write NAME=VALUE to set a label, or NAME- to remove it"),
    }
}
