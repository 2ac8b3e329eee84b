//! `tightknit topo`: prints or draws a node's topology, or the domains above nodes.

use std::io;

use tightknit_topology::{Domains, Topology};

use crate::args::{TopologyArgs, TopologyInput};
use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "FILE may also give the domains above nodes: Slurm's topology.conf or \
                  topology.yaml, the output of `scontrol show topology` or of ibnetdiscover, or \
                  our YAML.")]
pub struct Args {
    #[command(flatten)]
    topology: TopologyArgs,
    /// How to print the topology
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Yaml,
    /// For Graphviz
    Dot,
    /// A picture
    Svg,
    /// Lines for Slurm's gres.conf
    Gres,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let dump = match args.topology.read_node_or_domains()? {
        TopologyInput::Node(reading) => dump_node(&reading.topology, args.format),
        TopologyInput::Domains(domains) => dump_domains(&domains, args.format)?,
    };
    output::print(dump)
}

fn dump_node(topology: &Topology, format: Format) -> String {
    match format {
        Format::Table if output::supports_colour(&io::stdout()) => topology.to_coloured_table(),
        Format::Table => topology.to_table(),
        Format::Json => topology.to_json(),
        Format::Yaml => topology.to_yaml(),
        Format::Dot => topology.to_dot(&[]),
        Format::Svg => topology.to_svg(&[]),
        Format::Gres => topology.to_gres_conf(),
    }
}

fn dump_domains(domains: &Domains, format: Format) -> Result<String, Failure> {
    match format {
        Format::Table => Ok(domains.to_table()),
        Format::Json => Ok(domains.to_json()),
        Format::Yaml => Ok(domains.to_yaml()),
        Format::Dot => Ok(domains.to_dot()),
        Format::Svg | Format::Gres => Err(Failure::bad_input(
            "that format shows one node; for domains use table, json, yaml or dot",
        )),
    }
}
