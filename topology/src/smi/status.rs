//! The matrix of `nvidia-smi topo -p2p r`: the same frame as `topo -m`, with statuses for cells.

use super::header::Header;
use super::line::{self, Commas, Line, Section};
use super::row::{self, RowOutline};
use crate::device::Gpu;
use crate::error::{Error, excerpt};
use crate::observation::Observation;
use crate::peers::P2pTest;
use crate::warning::Warning;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Works,
    /// `GNS`: a card does not support P2P, whatever the board and its settings.
    UnsupportedByGpu,
    Unsupported,
    Unknown,
    Diagonal,
}

impl Status {
    fn parse(cell: &str) -> Option<Self> {
        match cell.to_ascii_uppercase().as_str() {
            "OK" => Some(Self::Works),
            "GNS" => Some(Self::UnsupportedByGpu),
            "CNS" | "TNS" | "NS" | "DR" => Some(Self::Unsupported),
            "U" => Some(Self::Unknown),
            "X" => Some(Self::Diagonal),
            _ => None,
        }
    }

    fn has_access(self) -> Option<bool> {
        match self {
            Self::Works => Some(true),
            Self::UnsupportedByGpu | Self::Unsupported => Some(false),
            Self::Unknown | Self::Diagonal => None,
        }
    }
}

/// Whether the matrix that starts with this row holds statuses.
pub(super) fn holds_statuses(first_row: &Line) -> bool {
    let Some(row) = RowOutline::find(first_row) else { return false };
    row.cells.get(1).is_some_and(|cell| Status::parse(cell).is_some())
}

/// Warns if the matrix is that of NVLink, atomics or PCIe. They all look like the matrix of P2P
/// reads, and only a pasted command tells them apart.
pub(super) fn warn_of_other_capability(section: Section) -> Option<Warning> {
    for line in section.command_lines() {
        let Some((_command, capability)) = line.text.split_once("-p2p ") else { continue };
        let capability = capability.trim();
        if !matches!(capability, "n" | "a" | "p") {
            return None;
        }
        return Some(Warning::new(format!(
            "line {}: skipped `-p2p {capability}`; only `r` and `w` say whether P2P works",
            line.number
        )));
    }
    None
}

pub(super) fn read(section: Section) -> Result<P2pTest, Error> {
    let header = Header::find(section)?;
    let mut access = Vec::new();
    let mut observations = Vec::new();
    for (gpu, lines) in row::group_lines(&header, section.body)?.iter().enumerate() {
        let statuses = read_row(lines[0], gpu, header.gpu_count)?;
        for (peer, &status) in statuses.iter().enumerate().skip(gpu + 1) {
            if status == Status::UnsupportedByGpu {
                observations.push(Observation::CardLacksP2p { gpus: [gpu, peer] });
            }
        }
        access.push(statuses.into_iter().map(Status::has_access).collect());
    }
    let gpus = vec![Gpu::default(); header.gpu_count];
    Ok(P2pTest { gpus, access, observations, ..P2pTest::default() })
}

fn read_row(line: &Line, gpu: usize, gpu_count: usize) -> Result<Vec<Status>, Error> {
    let label = format!("GPU{gpu}");
    let words = line::row_words(line, Commas::Separate)?;
    let label_position = words.iter().rposition(|word| word.text.eq_ignore_ascii_case(&label));
    let start = label_position.map_or(words.len(), |position| position + 1);
    let Some(cells) = words[start..].get(..gpu_count) else {
        let problem = format!("the row of {label} is cut off; paste all of the matrix");
        return Err(line.error(line.width(), problem));
    };

    let mut statuses = Vec::new();
    for (column, cell) in cells.iter().enumerate() {
        let fits_column = |status: &Status| (*status == Status::Diagonal) == (column == gpu);
        let Some(status) = Status::parse(cell.text).filter(fits_column) else {
            let problem = format!(
                "`{}` is no P2P status here; expected OK, CNS, GNS, TNS, NS, DR or U, \
                 and X on the diagonal",
                excerpt(cell.text)
            );
            return Err(line.error(cell.column, problem));
        };
        statuses.push(status);
    }
    Ok(statuses)
}
