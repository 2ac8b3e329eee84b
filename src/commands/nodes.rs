use std::path::PathBuf;

use serde_json::json;
use tightknit_client::{Client, Node, NodeChange, NodeState, Owner};
use tightknit_topology::shared::host_names;

use crate::failure::Failure;
use crate::input::{self, Source};
use crate::output::{self, Format, counted, gpu_list, word};
use crate::service::{self, Remote};

#[derive(clap::Args)]
#[command(after_help = "NAMES is a name, or a list with ranges such as 'a,gpu[01-16]'.")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show all nodes, or some (the default)
    List { names: Option<String> },
    /// Show the pods and YARN containers that have GPUs
    Tenants { names: Option<String> },
    /// Register nodes, or replace their topology
    Add {
        names: String,
        #[command(flatten)]
        source: Source,
        /// The GPUs' model, which a pasted matrix does not tell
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
        #[arg(value_name = "LABEL", required = true, value_parser = label_change)]
        labels: Vec<(String, Option<String>)>,
    },
    /// Take no new jobs
    Cordon {
        names: String,
        /// Why, for whoever lists the nodes
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Take no new jobs, and give notice to those that run
    Drain {
        names: String,
        /// How long they have to leave [default: 60]
        #[arg(long, value_name = "SECONDS")]
        grace_seconds: Option<u32>,
        /// Why, for whoever lists the nodes
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Take jobs again
    Uncordon { names: String },
    /// Vouch that only what is granted runs there: frees held-back GPUs, and lifts the hold of a restore
    Confirm {
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        names: Option<String>,
        /// Every node that is unconfirmed and has no agent
        #[arg(long)]
        all: bool,
        /// Also go on as if they had never had an agent
        #[arg(long)]
        forget_agent: bool,
    },
    /// Remove nodes on which nothing is allocated
    Remove { names: String },
    /// Replace the racks, spines and NVLink domains
    Domains {
        /// Slurm's topology.conf, or our YAML; `-` is standard input
        file: PathBuf,
    },
}

pub fn run(Args { action, remote }: Args) -> Result<(), Failure> {
    let (client, mut change) = (remote.client()?, NodeChange::default());
    let names = match action.unwrap_or(Action::List { names: None }) {
        Action::List { names } => return show(&named_or_all(&client, names)?, remote.format),
        Action::Tenants { names } => {
            return show_tenants(&named_or_all(&client, names)?, remote.format);
        }
        Action::Add { names, source, model, simulated } => {
            let mut topology = source.read()?.topology;
            if model.is_some() {
                topology = topology.with_model(model.as_deref()).map_err(Failure::bad_input)?;
            } else if !simulated && topology.gpus().any(|gpu| gpu.model.is_none()) {
                output::remark(
                    "warning",
                    "the GPUs' model is unknown, so a gang may mix them with other unknown ones; give it with --model",
                );
            }
            let topology = if simulated { topology.into_simulated() } else { topology };
            let add =
                |name: &str| client.register_node(name, &topology).and_then(|_| client.node(name));
            return show(&each(&names, add)?, remote.format);
        }
        Action::Remove { names } => {
            let removed = each(&names, |name| client.remove_node(name).map(|()| name.to_owned()))?;
            return match remote.format {
                Format::Table => {
                    output::line(format!("Removed {}.", counted(removed.len(), "node")))
                }
                Format::Json => output::json(&json!({"removed": removed})),
            };
        }
        Action::Domains { file } => return load_domains(&client, &file, remote.format),
        Action::Label { names, labels } => {
            change.labels = labels.into_iter().collect();
            names
        }
        Action::Cordon { names, note } => {
            (change.state, change.note) = (Some(NodeState::Cordoned), note);
            names
        }
        Action::Drain { names, grace_seconds, note } => {
            (change.state, change.grace_seconds, change.note) =
                (Some(NodeState::Draining), grace_seconds, note);
            names
        }
        Action::Confirm { names, forget_agent, .. } => {
            (change.confirm, change.forget_agent) = (true, forget_agent);
            let unconfirmed = || {
                let nodes = all_nodes(&client)?
                    .into_iter()
                    .filter(|node| node.unconfirmed && node.agent.is_none());
                let names = Some(Vec::from_iter(nodes.map(|node| node.name)).join(","))
                    .filter(|names| !names.is_empty());
                names.ok_or_else(|| Failure::failed("no node without an agent is unconfirmed"))
            };
            names.map_or_else(unconfirmed, Ok)?
        }
        Action::Uncordon { names } => {
            change.state = Some(NodeState::Open);
            names
        }
    };
    show(&each(&names, |name| client.change_node(name, &change))?, remote.format)
}

fn named_or_all(client: &Client, names: Option<String>) -> Result<Vec<Node>, Failure> {
    names.map_or_else(|| all_nodes(client), |names| each(&names, |name| client.node(name)))
}

fn all_nodes(client: &Client) -> Result<Vec<Node>, Failure> {
    Ok(service::all_pages(|cursor| client.nodes(cursor).map(|page| (page.items, page.next)))?)
}

/// Calls the service for each name, and stops at the first failure.
fn each<T>(
    names: &str,
    call: impl Fn(&str) -> Result<T, tightknit_client::Error>,
) -> Result<Vec<T>, Failure> {
    let names = host_names(names).map_err(Failure::bad_input)?;
    let call = |(done, name): (usize, &String)| {
        call(name).map_err(|error| match done {
            0 => Failure::from(error).about(format!("node {name}")),
            _ => Failure::from(error)
                .about(format!("stopped after {} at node {name}", counted(done, "node"))),
        })
    };
    names.iter().enumerate().map(call).collect()
}

fn label_change(text: &str) -> Result<(String, Option<String>), String> {
    match (text.split_once('='), text.strip_suffix('-')) {
        (Some((name, value)), _) => Ok((name.into(), Some(value.into()))),
        (None, Some(name)) => Ok((name.into(), None)),
        (None, None) => Err("write NAME=VALUE to set a label, or NAME- to remove it".into()),
    }
}

fn load_domains(client: &Client, file: &std::path::Path, format: Format) -> Result<(), Failure> {
    let loaded =
        client.set_domains(&input::read(file)?).map_err(|error| input::refused(file, error))?;
    loaded.warnings.iter().for_each(|warning| output::remark("warning", warning));
    match format {
        Format::Table => output::line(format!("Loaded {}.", counted(loaded.domains, "domain"))),
        Format::Json => output::json(&loaded),
    }
}

fn remarks(node: &Node) -> Vec<String> {
    let faults =
        node.faults.iter().map(|fault| format!("GPU {} is faulty: {}", fault.gpu, fault.reason));
    let lists =
        [("busy outside any allocation", &node.busy), ("not yet reported idle", &node.held_back)];
    let lists = lists
        .into_iter()
        .filter(|(_, gpus)| !gpus.is_empty())
        .map(|(what, gpus)| format!("{what}: {}", gpu_list(gpus)));
    let unconfirmed = node.unconfirmed.then(|| "unconfirmed since a restore".into());
    node.note.clone().into_iter().chain(unconfirmed).chain(faults).chain(lists).collect()
}

fn show(nodes: &[Node], format: Format) -> Result<(), Failure> {
    if let Format::Json = format {
        return output::json(&json!({"items": nodes}));
    } else if nodes.is_empty() {
        return output::line(
            "No node is registered. Add one with `tightknit nodes add NAME [FILE]`.",
        );
    }
    let row = |node: &Node| {
        let labels = node.labels.iter().map(|(name, value)| format!("{name}={value}"));
        [
            node.name.clone(),
            word(node.state),
            format!("{}{}", node.gpu_count, if node.simulated { " simulated" } else { "" }),
            gpu_list(&node.free),
            if node.reserved.is_empty() { String::new() } else { gpu_list(&node.reserved) },
            if node.owner == Owner::Service { node.allocations.len() } else { node.tenants.len() }
                .to_string(),
            if node.owner == Owner::Service { String::new() } else { word(node.owner) },
            node.models.join(", "),
            node.domains.join(" < "),
            Vec::from_iter(labels).join(","),
            node.agent
                .clone()
                .map(|state| if node.launcher { state + ", launches" } else { state })
                .unwrap_or_default(),
            remarks(node).join("; "),
        ]
    };
    let headings = [
        "NODE", "STATE", "GPUS", "FREE", "RESERVED", "JOBS", "OWNER", "MODEL", "DOMAINS", "LABELS",
        "AGENT", "NOTE",
    ];
    output::print(output::table(headings, nodes.iter().map(row)))
}

/// The pods and YARN containers that have GPUs.
fn show_tenants(nodes: &[Node], format: Format) -> Result<(), Failure> {
    let tenants = || {
        nodes.iter().flat_map(|node| node.tenants.iter().map(move |tenant| (&node.name, tenant)))
    };
    if let Format::Json = format {
        let item = |(node, tenant)| {
            let mut item = json!(tenant);
            item["node"] = json!(node);
            item
        };
        return output::json(&json!({"items": Vec::from_iter(tenants().map(item))}));
    } else if tenants().next().is_none() {
        return output::line("No pod or YARN container has GPUs.");
    }
    let rows = tenants().map(|(node, tenant)| {
        [
            node.clone(),
            tenant.name.clone(),
            gpu_list(&tenant.gpus),
            tenant.cost.to_string(),
            tenant.ideal_cost.to_string(),
        ]
    });
    output::print(output::table(["NODE", "TENANT", "GPUS", "COST", "IDEAL"], rows))
}
