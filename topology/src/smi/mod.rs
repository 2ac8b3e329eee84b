//! Reads the text of `nvidia-smi topo -m` and of P2P tests, as people paste it.
//!
//! Pasting destroys alignment but keeps order, so nothing here depends on columns lining up:
//!
//! 1. Each line is split into words, dropping escape codes and table rules (`line`).
//! 2. A matrix's first row is where `GPU0` is followed by `X`. What all lines start with is
//!    dropped (`prefix`).
//! 3. The header above the first row says which columns there are (`header`).
//! 4. Each row must have one link for each column (`row`). Cells that are glued together are told
//!    apart by their spelling (`cell`).
//! 5. What is left of a row is its affinities (`affinity`).
//!
//! `matrix` puts steps 3 to 5 together. `status`, `bandwidth` and `nvbandwidth` read P2P tests.

mod affinity;
mod bandwidth;
mod cell;
mod header;
mod line;
mod matrix;
mod nvbandwidth;
mod pci_only;
mod prefix;
mod row;
mod status;

use crate::dump::SIMULATED_BANNER;
use crate::error::Error;
use crate::graph::Topology;
use crate::peers::P2pTest;
use crate::warning::Warning;
use line::{Line, Section};
pub use nvbandwidth::MEASURED_TITLE;

/// Launchers print one copy a rank. Past this many, the input is a log and not a paste.
const MAX_MATRICES: usize = 1024;

/// All that a text holds. It may hold nothing.
#[derive(Default)]
pub(crate) struct Paste {
    pub topology: Option<Topology>,
    pub p2p_tests: Vec<P2pTest>,
}

pub(crate) fn scan(text: &str, warnings: &mut Vec<Warning>) -> Result<Paste, Error> {
    if let Some(test) = nvbandwidth::read_json(text)? {
        return Ok(Paste { topology: None, p2p_tests: vec![test] });
    }
    let mut lines = line::split(text)?;
    prefix::blank(&mut lines);
    let sections = sections(&lines)?;

    let mut matrices = LinkMatrices::default();
    let mut pci_only_sections = Vec::new();
    let mut p2p_tests = Vec::new();
    for &section in &sections {
        if !status::holds_statuses(section.first_row()) {
            if pci_only::hides_nvlinks(section) {
                pci_only_sections.push(section);
            } else {
                matrices.read(section, warnings)?;
            }
        } else if let Some(warning) = status::warn_of_other_capability(section) {
            warnings.push(warning);
        } else {
            p2p_tests.push(status::read(section)?);
        }
    }
    // Beside a matrix of `topo -m`, one of `topo -mp` adds nothing.
    if matrices.topology.is_none() {
        for section in pci_only_sections {
            matrices.read(section, warnings)?;
        }
        if matrices.topology.as_ref().is_some_and(|node| node.gpu_count() > 1) {
            warnings.push(pci_only::warning());
        }
    }
    p2p_tests.extend(bandwidth::read(&lines)?);
    p2p_tests.extend(nvbandwidth::read(&lines)?);
    if sections.is_empty() {
        refuse_header_without_rows(&lines)?;
    }
    if sections.is_empty() && p2p_tests.is_empty() {
        nvbandwidth::refuse_other_tests(&lines)?;
    }

    let mut topology = matrices.into_topology(warnings)?;
    if topology.is_some() && lines.iter().any(is_simulated_banner) {
        topology = topology.map(Topology::into_simulated);
    }
    Ok(Paste { topology, p2p_tests })
}

/// Finds the first row of each matrix, and the lines around it.
fn sections<'a>(lines: &'a [Line<'a>]) -> Result<Vec<Section<'a>>, Error> {
    let first_rows = (0..lines.len()).filter(|&index| row::is_first(&lines[index]));
    let first_rows: Vec<usize> = first_rows.take(MAX_MATRICES + 1).collect();
    if let Some(&excess) = first_rows.get(MAX_MATRICES) {
        return Err(lines[excess].error(1, format!("over {MAX_MATRICES} matrices; pass only one")));
    }
    let mut sections = Vec::new();
    let mut start = 0;
    for (nth, &first_row) in first_rows.iter().enumerate() {
        let end = first_rows.get(nth + 1).copied().unwrap_or(lines.len());
        sections.push(Section { above: &lines[start..first_row], body: &lines[first_row..end] });
        start = first_row + 1;
    }
    Ok(sections)
}

fn refuse_header_without_rows(lines: &[Line]) -> Result<(), Error> {
    let Some(header) = lines.iter().find(|line| header::is_header(line)) else { return Ok(()) };
    let problem = "no row that starts `GPU0 X` follows this header; \
                   if the matrix is cut off, paste all of it";
    Err(header.error(1, problem))
}

fn is_simulated_banner(line: &Line) -> bool {
    line.without_prefix().trim() == SIMULATED_BANNER
}

/// The link matrices of one text. Those that can be read must all be the same.
#[derive(Default)]
struct LinkMatrices {
    topology: Option<Topology>,
    /// The line of the first row that `topology` was read from.
    line_number: usize,
    failures: Vec<Error>,
}

impl LinkMatrices {
    fn read(&mut self, section: Section, warnings: &mut Vec<Warning>) -> Result<(), Error> {
        let mut own_warnings = Vec::new();
        match (matrix::read(section, &mut own_warnings), &self.topology) {
            (Err(error), _) => self.failures.push(error),
            (Ok(topology), None) => {
                warnings.append(&mut own_warnings);
                self.topology = Some(topology);
                self.line_number = section.first_row().number;
            }
            (Ok(topology), Some(first)) if topology == *first => {}
            (Ok(_), Some(_)) => {
                let problem = format!(
                    "this matrix differs from the one at line {}; pass only one",
                    self.line_number
                );
                return Err(section.first_row().error(1, problem));
            }
        }
        Ok(())
    }

    /// A damaged matrix is an error only if no other could be read.
    fn into_topology(self, warnings: &mut Vec<Warning>) -> Result<Option<Topology>, Error> {
        for failure in self.failures {
            if self.topology.is_none() {
                return Err(failure);
            }
            warnings.push(Warning::new(format!("skipped a second matrix: {failure}")));
        }
        Ok(self.topology)
    }
}
