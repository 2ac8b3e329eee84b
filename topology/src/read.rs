use crate::document::Document;
use crate::error::{Error, Warning};
use crate::graph::Topology;
use crate::observation::Observation;
use crate::syntax::{self, Scalar};
use crate::{domains, nccl_xml, smi, text};

/// A topology, and what was doubtful in its source.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reading {
    /// The node, under the weights that its source lists or else the default ones.
    pub topology: Topology,
    /// What the user should be told.
    pub warnings: Vec<Warning>,
    /// What the live machine showed besides its topology; nothing for a file.
    pub(crate) observations: Vec<Observation>,
}

/// Reads one node from the text of `nvidia-smi topo -m`, a P2P test's output, both together,
/// NCCL's topology XML, or our own JSON or YAML. The format is detected.
pub fn parse(input: &[u8]) -> Result<Reading, Error> {
    let text = text::decode(input)?;
    let mut warnings = Vec::new();
    let document = || syntax::from_document::<Document<Scalar>>(&text);
    let topology = match syntax::has_field(&text, &["gpus", "links"]).then(document) {
        Some(Ok(document)) => document.into_topology(&mut warnings),
        // A log or a comment can have `gpus: 8` in it, so the other formats get their turn.
        Some(Err(error)) => foreign(&text, false, &mut warnings)
            .map_err(|other| if other == Error::NotANode { other } else { error }),
        None => foreign(&text, true, &mut warnings).map_err(|error| match error {
            // Say which field is misspelt.
            Error::UnknownFormat if text.trim_start().starts_with('{') => {
                document().err().unwrap_or(error)
            }
            _ => error,
        }),
    }?;
    Ok(Reading { topology, warnings, observations: Vec::new() })
}

/// Reads the formats that are not ours. `test_is_enough` lets a P2P test stand for a node.
fn foreign(
    text: &str,
    test_is_enough: bool,
    warnings: &mut Vec<Warning>,
) -> Result<Topology, Error> {
    let xml = nccl_xml::is_xml(text).then(|| nccl_xml::parse(text, warnings)).transpose()?;
    let smi::Paste { topology: matrix, tests } = match smi::scan(text, warnings) {
        // A comment in the XML can look like the start of a matrix.
        Err(_) if xml.is_some() && nccl_xml::stands_alone(text) => smi::Paste::default(),
        paste => paste?,
    };
    let mut topology = match (xml, matrix, tests.last()) {
        (Some(_), Some(_), _) => {
            return Err(Error::invalid("the input", "it has both XML and a matrix; pass only one"));
        }
        (Some(topology), ..) | (_, Some(topology), _) => topology,
        (.., Some(test)) if test_is_enough => test.bare_topology(warnings)?,
        _ if domains::is_domains(text) => return Err(Error::NotANode),
        _ => return Err(Error::UnknownFormat),
    };
    tests.iter().try_for_each(|test| test.lay_over(&mut topology))?;
    Ok(topology)
}

impl From<Topology> for Reading {
    fn from(topology: Topology) -> Self {
        Self { topology, warnings: Vec::new(), observations: Vec::new() }
    }
}

impl Reading {
    /// Lays the output of `nvidia-smi topo -p2p r` or of p2pBandwidthLatencyTest over the node.
    ///
    /// The links that it changes get default weights, so apply any other profile afterwards.
    pub fn with_p2p_test(mut self, input: &[u8]) -> Result<Self, Error> {
        let tests = smi::scan(&text::decode(input)?, &mut self.warnings)?.tests;
        if tests.is_empty() {
            let problem = "not found; pass the output of `nvidia-smi topo -p2p r` or of p2pBandwidthLatencyTest";
            return Err(Error::invalid("the P2P test", problem));
        }
        tests.iter().try_for_each(|test| test.lay_over(&mut self.topology))?;
        Ok(self)
    }
}
