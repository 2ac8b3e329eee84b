//! Tells the matrix of `nvidia-smi topo -mp`, which shows PCIe paths in place of NVLinks, from that
//! of `topo -m`. Only the pasted command or the legend does.

use super::cell::is_link_labels;
use super::line::{self, Commas, Line, Section, split_numbered};
use crate::warning::Warning;

pub(super) fn hides_nvlinks(section: Section) -> bool {
    let has_pci_only_origin = match section.command_lines().find_map(command_is_pci_only) {
        Some(is_pci_only) => is_pci_only,
        None => legend_lacks_nvlink(section),
    };
    has_pci_only_origin && !section.body.iter().any(has_nvlink_cell)
}

pub(super) fn warning() -> Warning {
    Warning::new(
        "this matrix looks like that of `nvidia-smi topo -mp`, which hides any NVLinks; \
         pass the whole output of `nvidia-smi topo -m`",
    )
}

/// `None` if the line has no command that prints a matrix of links.
fn command_is_pci_only(line: &Line) -> Option<bool> {
    let mut words = line::words(&line.text, Commas::Separate).map(|word| word.text);
    words.find(|word| word.eq_ignore_ascii_case("topo"))?;
    match words.next()?.to_ascii_lowercase().as_str() {
        "-mp" | "--matrix_pci" => Some(true),
        "-m" | "--matrix" => Some(false),
        _ => None,
    }
}

/// The legend of `topo -m` explains `NV#` right after `PIX`, even on a machine without NVLink.
fn legend_lacks_nvlink(section: Section) -> bool {
    let has = |words: &str| section.body.iter().any(|line| line.text.contains(words));
    has("single PCIe") && !has("NVLinks")
}

fn has_nvlink_cell(line: &Line) -> bool {
    let mut words = line::words(&line.text, Commas::Separate);
    words.any(|word| is_link_labels(word.text) && split_numbered(word.text, "NV").is_some())
}
