//! Detects the format of a node's description, and hands it to that format's reader.

use crate::document::{self, Document};
use crate::error::Error;
use crate::graph::Topology;
use crate::observation::Observation;
use crate::peers::P2pTest;
use crate::syntax::{self, Scalar};
use crate::text::Text;
use crate::warning::Warning;
use crate::{domains, nccl_xml, other_output, smi, tolerant};

/// A topology, and what was doubtful in its source.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reading {
    /// The node, under the weights that its source lists or else the default ones.
    pub topology: Topology,
    /// What the user should be told.
    pub warnings: Vec<Warning>,
    /// What the source showed besides the topology.
    pub(crate) observations: Vec<Observation>,
}

/// Reads one node from the text of `nvidia-smi topo -m`, a P2P test's output, both together,
/// NCCL's topology XML, or our own JSON or YAML. The format is detected.
pub fn parse(input: &[u8]) -> Result<Reading, Error> {
    parse_text(&Text::decode(input)?, None)
}

/// Like [`parse`], for the host with this `host_hash` in a dump of NCCL's that has several.
pub fn parse_host(input: &[u8], host: &str) -> Result<Reading, Error> {
    let text = Text::decode(input)?;
    if !nccl_xml::is_xml(text.as_str()) {
        return Err(Error::invalid("--host", "only NCCL's XML can hold several hosts; drop it"));
    }
    parse_text(&text, Some(host))
}

fn parse_text(text: &Text, host: Option<&str>) -> Result<Reading, Error> {
    if syntax::has_field(text.as_str(), &["gpus", "links"]) {
        read_likely_document(text, host)
    } else {
        read_likely_tool_output(text, host)
    }
}

/// Like [`parse`], but our own JSON may have unknown fields. For input from our own programs.
pub fn parse_tolerant(input: &[u8]) -> Result<Reading, Error> {
    let text = Text::decode(input)?;
    let Some(document) = tolerant_document(text.as_str().as_bytes()) else {
        return parse_text(&text, None);
    };
    text.check_outside_comments()?;
    read_document(document)
}

fn read_document(document: Document<Scalar>) -> Result<Reading, Error> {
    let mut warnings = Vec::new();
    let topology = document.into_topology(&mut warnings)?;
    Ok(Reading { topology, warnings, observations: Vec::new() })
}

fn tolerant_document(json: &[u8]) -> Option<Document<Scalar>> {
    document::LIMITS.check_json(json).ok()?;
    tolerant::from_json(json).ok()
}

/// Reads text that has a field of our own JSON or YAML.
fn read_likely_document(text: &Text, host: Option<&str>) -> Result<Reading, Error> {
    let document_error = match syntax::from_document::<Document<Scalar>>(text, &document::LIMITS) {
        Ok(document) => return read_document(document),
        Err(error) => error,
    };
    // A log or a comment can have `gpus: 8` in it, so the other formats get their turn.
    match read_tool_output(text.as_str(), host, LoneP2pTest::Refuse) {
        Ok(reading) => Ok(reading),
        Err(error @ (Error::NotANode | Error::AmdGpus)) => Err(error),
        Err(_) => Err(document_error),
    }
}

/// Reads text that has no field of our own JSON or YAML.
fn read_likely_tool_output(text: &Text, host: Option<&str>) -> Result<Reading, Error> {
    let result = read_tool_output(text.as_str(), host, LoneP2pTest::Accept);
    let is_json = text.as_str().trim_start().starts_with('{');
    if is_json && matches!(result, Err(Error::UnknownFormat)) {
        // The error of the JSON reader says which field is misspelt.
        syntax::from_document::<Document<Scalar>>(text, &document::LIMITS)?;
    }
    result
}

/// Whether a P2P test without a matrix or XML may stand for a node.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LoneP2pTest {
    Accept,
    Refuse,
}

/// Reads what `nvidia-smi`, NCCL and the P2P tests write, and names what other tools do.
fn read_tool_output(
    text: &str,
    host: Option<&str>,
    lone_test: LoneP2pTest,
) -> Result<Reading, Error> {
    let mut warnings = Vec::new();
    let (topology, p2p_tests) = scan_tool_output(text, host, lone_test, &mut warnings)
        .map_err(|error| other_output::explain(error, text))?;
    warnings.extend(other_output::warn_of_lost_gpu(text));
    Reading { topology, warnings, observations: Vec::new() }.with_tests(&p2p_tests)
}

/// Finds a node in the text, and the P2P tests that are yet to be laid over it.
fn scan_tool_output(
    text: &str,
    host: Option<&str>,
    lone_test: LoneP2pTest,
    warnings: &mut Vec<Warning>,
) -> Result<(Topology, Vec<P2pTest>), Error> {
    let from_xml =
        if nccl_xml::is_xml(text) { Some(nccl_xml::parse(text, host, warnings)?) } else { None };
    let paste = match smi::scan(text, warnings) {
        Ok(paste) => paste,
        // A comment in the XML can look like the start of a matrix.
        Err(_) if from_xml.is_some() && nccl_xml::stands_alone(text) => smi::Paste::default(),
        Err(error) => return Err(error),
    };
    if from_xml.is_some() && paste.topology.is_some() {
        return Err(Error::invalid("the input", "it has both XML and a matrix; pass only one"));
    }

    let topology = match (from_xml.or(paste.topology), paste.p2p_tests.last()) {
        (Some(topology), _) => topology,
        (None, Some(test)) if lone_test == LoneP2pTest::Accept => test.bare_topology(warnings)?,
        _ if domains::is_domains(text) => return Err(Error::NotANode),
        _ => return Err(Error::UnknownFormat),
    };
    Ok((topology, paste.p2p_tests))
}

impl From<Topology> for Reading {
    fn from(topology: Topology) -> Self {
        Self { topology, warnings: Vec::new(), observations: Vec::new() }
    }
}

impl Reading {
    /// Lays the output of `nvidia-smi topo -p2p r` or of p2pBandwidthLatencyTest over the node.
    ///
    /// The weights keep their unit. For the exact weights of a site's profile, apply it afterwards.
    pub fn with_p2p_test(mut self, input: &[u8]) -> Result<Self, Error> {
        let text = Text::decode(input)?;
        let explain = |error| other_output::explain(error, text.as_str());
        let paste = smi::scan(text.as_str(), &mut self.warnings).map_err(explain)?;
        if paste.p2p_tests.is_empty() {
            if let error @ (Error::AmdGpus | Error::OtherOutput(_)) = explain(Error::UnknownFormat)
            {
                return Err(error);
            }
            let problem = "not found; pass the output of `nvidia-smi topo -p2p r` or of \
                           p2pBandwidthLatencyTest";
            return Err(Error::invalid("the P2P test", problem));
        }
        self.with_tests(&paste.p2p_tests)
    }

    fn with_tests(mut self, tests: &[P2pTest]) -> Result<Self, Error> {
        for test in tests {
            test.apply_to(&mut self.topology)?;
            self.observations.extend(&test.observations);
        }
        Ok(self)
    }
}
