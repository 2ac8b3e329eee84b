//! The flags that say which topology to read, and how to weigh its links.

use std::path::{Path, PathBuf};

use tightknit_topology::shared::{DomainLabels, parse_host};
use tightknit_topology::{Domains, Error, Reading, Weights};

use crate::failure::Failure;
use crate::{input, output};

#[derive(clap::Args)]
pub struct TopologyArgs {
    /// Output of `nvidia-smi topo -m`, NCCL's XML, or our JSON or YAML; `-` is standard input
    /// [default: this machine]
    #[arg(value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// The `host_hash` of the host to read, where NCCL's XML has several
    #[arg(long, value_name = "HASH", requires = "file")]
    host: Option<String>,
    /// Output of `nvidia-smi topo -p2p r`, p2pBandwidthLatencyTest or nvbandwidth, for the links
    #[arg(long, value_name = "FILE")]
    p2p: Vec<PathBuf>,
    #[command(flatten)]
    weights: WeightsArg,
}

/// What a topology file describes: one node, or the domains above nodes.
pub enum TopologyInput {
    Node(Reading),
    Domains(Domains),
}

impl TopologyArgs {
    /// Reads the file, or else this machine. A file of domains is refused.
    pub fn read_node(&self) -> Result<Reading, Failure> {
        match self.read_node_or_domains()? {
            TopologyInput::Node(reading) => Ok(reading),
            TopologyInput::Domains(_) => Err(Failure::bad_input(Error::NotANode)),
        }
    }

    pub fn read_node_or_domains(&self) -> Result<TopologyInput, Failure> {
        let found = match &self.file {
            Some(path) => read_file(path, self.host.as_deref())?,
            None => TopologyInput::Node(read_this_machine()?),
        };
        match found {
            TopologyInput::Node(reading) => Ok(TopologyInput::Node(self.apply_flags(reading)?)),
            TopologyInput::Domains(_) => Ok(found),
        }
    }

    /// Applies `--p2p` and `--weights` to a reading, and prints the reading's warnings.
    pub fn apply_flags(&self, mut reading: Reading) -> Result<Reading, Failure> {
        for path in &self.p2p {
            let test = input::read(path)?;
            reading = reading.with_p2p_test(&test).map_err(|error| input::bad_file(path, error))?;
        }
        if let Some(weights) = self.weights.load()? {
            reading.topology = reading.topology.with_weights(&weights);
        }
        output::warn_all(&reading.warnings);
        Ok(reading)
    }
}

fn read_file(path: &Path, host: Option<&str>) -> Result<TopologyInput, Failure> {
    let bytes = input::read(path)?;
    let parsed = match host {
        Some(host) => parse_host(&bytes, host),
        None => tightknit_topology::parse(&bytes),
    };
    match parsed {
        Ok(reading) => Ok(TopologyInput::Node(reading)),
        Err(Error::NotANode) => Ok(TopologyInput::Domains(input::parse_domains(path, &bytes)?)),
        Err(error) => Err(input::bad_file(path, error)),
    }
}

fn read_this_machine() -> Result<Reading, Failure> {
    let hint = "to read another machine, pass its `nvidia-smi topo -m` as FILE";
    tightknit_topology::discover().map_err(|error| Failure::bad_input(error).with_hint(hint))
}

#[derive(clap::Args)]
pub struct WeightsArg {
    /// A built-in profile or a YAML file [default: the topology's own weights, or else `default`]
    #[arg(long, value_name = "default|hadoop|FILE")]
    weights: Option<PathBuf>,
}

impl WeightsArg {
    /// `None` if the flag is not given.
    pub fn load(&self) -> Result<Option<Weights>, Failure> {
        let Some(path) = &self.weights else { return Ok(None) };
        if let Some(profile) = path.to_str().and_then(Weights::named) {
            return Ok(Some(profile));
        }
        let hint = "--weights takes `default`, `hadoop` or a YAML file";
        let bytes = input::read(path).map_err(|failure| failure.with_hint(hint))?;
        let (weights, warnings) =
            Weights::parse(&bytes).map_err(|error| input::bad_file(path, error))?;
        output::warn_all(&warnings);
        Ok(Some(weights))
    }
}

#[derive(clap::Args)]
pub struct DomainLabelsArg {
    /// The labels that name a node's domains, nearest first, as in
    /// nvlink=KEY,rack=KEY,spine=KEY,zone=KEY; or `none`. `default` has those of Topograph, the GPU
    /// Operator, GKE and EKS, and Kubernetes' zone
    #[arg(long, value_name = "LIST", default_value = "default")]
    pub domain_labels: DomainLabels,
}
