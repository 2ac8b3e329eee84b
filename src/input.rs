//! Topologies, weights, domains and queues, from wherever the arguments point.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use tightknit_agent::VisibleGpus;
use tightknit_scheduler::cluster::Queues;
use tightknit_topology::{Domains, Error, MAX_INPUT_BYTES, Reading, Topology, Warning, Weights};

use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
pub struct Source {
    /// Output of `nvidia-smi topo -m`, NCCL's XML, or our JSON or YAML; `-` is standard input [default: this machine]
    #[arg(value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Output of `nvidia-smi topo -p2p r` or p2pBandwidthLatencyTest, to lay over the links
    #[arg(long, value_name = "FILE")]
    p2p: Vec<PathBuf>,
    #[command(flatten)]
    weights: WeightsArg,
}

#[derive(clap::Args)]
pub struct WeightsArg {
    /// A built-in profile or a YAML file [default: the topology's own weights, or else `default`]
    #[arg(long, value_name = "default|hadoop|FILE")]
    weights: Option<PathBuf>,
}

/// What a file can describe.
pub enum Subject {
    Node(Reading),
    Domains(Domains),
}

impl Source {
    pub fn read(&self) -> Result<Reading, Failure> {
        match self.read_subject()? {
            Subject::Node(reading) => Ok(reading),
            Subject::Domains(_) => Err(Failure::bad_input(Error::NotANode)),
        }
    }

    pub fn read_subject(&self) -> Result<Subject, Failure> {
        let hint = "to read another machine, pass its `nvidia-smi topo -m` as FILE";
        let reading = match &self.file {
            None => tightknit_topology::discover()
                .map_err(|error| Failure::bad_input(format!("{error}; {hint}")))?,
            Some(path) => {
                let input = read(path)?;
                match tightknit_topology::parse(&input) {
                    Err(Error::NotANode) => {
                        return parse_domains(path, &input).map(Subject::Domains);
                    }
                    reading => reading.map_err(|error| in_file(path, error))?,
                }
            }
        };
        self.refine(reading).map(Subject::Node)
    }

    /// Applies the P2P tests and the weights, and shows the warnings.
    pub fn refine(&self, mut reading: Reading) -> Result<Reading, Failure> {
        for path in &self.p2p {
            reading = reading.with_p2p_test(&read(path)?).map_err(|error| in_file(path, error))?;
        }
        reading.topology =
            self.weights.load()?.iter().fold(reading.topology, Topology::with_weights);
        warn(&reading.warnings);
        Ok(reading)
    }
}

pub fn read_node(path: &Path) -> Result<Reading, Failure> {
    let reading = tightknit_topology::parse(&read(path)?).map_err(|error| in_file(path, error))?;
    reading
        .warnings
        .iter()
        .for_each(|warning| output::remark("warning", format!("{}: {warning}", name(path))));
    Ok(reading)
}

pub fn read_queues(path: &Path) -> Result<Queues, Failure> {
    Queues::parse(&read(path)?).map_err(|error| in_file(path, error))
}

pub fn read_domains(path: &Path) -> Result<Domains, Failure> {
    parse_domains(path, &read(path)?)
}

fn parse_domains(path: &Path, input: &[u8]) -> Result<Domains, Failure> {
    let (domains, warnings) = Domains::parse(input).map_err(|error| in_file(path, error))?;
    warn(&warnings);
    Ok(domains)
}

impl WeightsArg {
    pub fn load(&self) -> Result<Option<Weights>, Failure> {
        let Some(path) = &self.weights else { return Ok(None) };
        if let Some(profile) = path.to_str().and_then(Weights::named) {
            return Ok(Some(profile));
        }
        let hint = |failure: Failure| {
            format!("{}; --weights takes `default`, `hadoop` or a YAML file", failure.message)
        };
        let input = read(path).map_err(|failure| Failure::bad_input(hint(failure)))?;
        let (weights, warnings) = Weights::parse(&input).map_err(|error| in_file(path, error))?;
        warn(&warnings);
        Ok(Some(weights))
    }
}

pub fn warn(warnings: &[Warning]) {
    warnings.iter().for_each(|warning| output::remark("warning", warning));
}

/// Shows what is doubtful in an inherited `CUDA_VISIBLE_DEVICES`.
pub fn warn_of_visible_gpus(topology: &Topology) {
    for warning in VisibleGpus::inherited(topology).warnings {
        output::remark("warning", warning);
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    read_up_to(path, MAX_INPUT_BYTES)
}

/// Reads one byte past the limit at most, so that the reader can refuse an endless input.
pub fn read_up_to(path: &Path, limit_bytes: usize) -> Result<Vec<u8>, Failure> {
    let source: io::Result<Box<dyn Read>> = if path == Path::new("-") {
        Ok(Box::new(io::stdin()))
    } else {
        File::open(path).map(|file| Box::new(file) as _)
    };
    let mut input = Vec::new();
    source
        .and_then(|source| source.take(limit_bytes as u64 + 1).read_to_end(&mut input))
        .map_err(|error| Failure::bad_input(format!("cannot read {}: {error}", name(path))))?;
    Ok(input)
}

/// The service's answer to a file.
pub fn refused(path: &Path, error: tightknit_client::Error) -> Failure {
    match error {
        tightknit_client::Error::Refused(_) => {
            Failure::from(error).about(format!("{} is not loaded", name(path)))
        }
        _ => error.into(),
    }
}

pub fn in_file(path: &Path, error: impl std::fmt::Display) -> Failure {
    Failure::bad_input(format!("{}: {error}", name(path)))
}

fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}
