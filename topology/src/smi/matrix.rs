//! Builds a node from one matrix of `nvidia-smi topo -m` and the legends below it.

use std::collections::{HashMap, HashSet};

use super::affinity;
use super::header::Header;
use super::line::{self, Commas, Line, Section};
use super::row::{self, Row};
use crate::device::{Nic, is_identifier};
use crate::dump::withheld_in_table;
use crate::error::Error;
use crate::graph::Topology;
use crate::warning::Warning;

pub(super) fn read(section: Section, warnings: &mut Vec<Warning>) -> Result<Topology, Error> {
    let header = Header::find(section)?;
    let rows = Row::read_all(&header, section.body)?;
    row::check_nic_rows(&header, section.body)?;

    let mut gpus = affinity::read(&header, &rows, warnings);
    for line in section.body {
        if let Some((index, reason)) = withheld_in_table(line.without_prefix())
            && let Some(gpu) = gpus.get_mut(index)
        {
            gpu.withheld = Some(reason);
        }
    }

    let devices = nic_legend(section.body, &header.nics);
    let mut nics = Vec::new();
    for (index, name) in header.nics.iter().enumerate() {
        let column = header.gpu_count + index;
        nics.push(Nic {
            name: name.clone(),
            device: devices.get(&name.to_ascii_uppercase()).cloned(),
            links: rows.iter().map(|row| row.link(column).kind).collect(),
        });
    }
    Topology::from_matrix(gpus, nics, |a, b| rows[a].link(b), warnings)
}

/// The device of each NIC, by its name in upper case, from the lines that end like `NIC0: mlx5_0`.
fn nic_legend(lines: &[Line], nics: &[String]) -> HashMap<String, String> {
    let nics: HashSet<String> = nics.iter().map(|name| name.to_ascii_uppercase()).collect();
    let mut devices = HashMap::new();
    for line in lines {
        if let Some((before, after)) = line.text.rsplit_once(':')
            && let Some(name) = line::words(before, Commas::JoinDigits).last()
            && let Some(device) = line::words(after, Commas::JoinDigits).next()
            && is_identifier(device.text)
            && nics.contains(&name.text.to_ascii_uppercase())
        {
            devices.insert(name.text.to_ascii_uppercase(), device.text.to_owned());
        }
    }
    devices
}
