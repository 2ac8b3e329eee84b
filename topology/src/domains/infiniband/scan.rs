//! Reads the switches in the output of `ibnetdiscover`. Each has a line, and one for each cable:
//!
//! ```text
//! Switch  65 "S-0000000000000a01"   # "MF0;leaf1:MQM9700/U1" enhanced port 0 lid 1 lmc 0
//! [1]     "H-0000000000000b01"[1](b01)   # "node01 mlx5_0" lid 5 4xNDR
//! [33]    "S-0000000000000c01"[7]        # "MF0;spine1:MQM9700/U1" lid 9 4xNDR
//! ```
//!
//! The adapters' own blocks follow. They repeat the same cables, so they are skipped.

use std::collections::BTreeSet;

use crate::domains::line_location;
use crate::error::{Error, excerpt};

/// A port's number is one byte.
pub(super) const MAX_PORTS: usize = 255;

pub(super) struct Switch<'a> {
    pub device: Device<'a>,
    pub adapters: Vec<Device<'a>>,
    /// The positions of the switches that this one is cabled to.
    pub neighbours: BTreeSet<usize>,
}

/// A switch, an adapter or a router, as one line names it.
#[derive(Clone, Copy)]
pub(super) struct Device<'a> {
    /// `S-`, `H-` or `R-` for its kind, and its GUID.
    pub id: &'a str,
    pub description: &'a str,
    pub line: usize,
}

/// A switch with the device at the other end of each cable.
struct Block<'a> {
    switch: Device<'a>,
    peers: Vec<Device<'a>>,
}

pub(in crate::domains) fn is_ibnetdiscover(text: &str) -> bool {
    text.lines().any(|line| first_word(line) == "Switch" && line.contains("\"S-"))
}

/// The switches in order of GUID, since the file's order depends on where the discovery started.
pub(super) fn switches(text: &str) -> Result<Vec<Switch<'_>>, Error> {
    let mut blocks = blocks(text)?;
    blocks.sort_by_key(|block| block.switch.id);
    for [first, second] in blocks.array_windows() {
        if first.switch.id == second.switch.id {
            return Err(second.switch.error("is listed twice; pass one run of `ibnetdiscover`"));
        }
    }

    const CUT_OFF: &str = "is missing, or some of its ports are; is the output cut off?";
    let mut switches = Vec::new();
    for block in &blocks {
        let mut switch =
            Switch { device: block.switch, adapters: Vec::new(), neighbours: BTreeSet::new() };
        for &peer in &block.peers {
            if peer.id.starts_with("H-") {
                switch.adapters.push(peer);
            } else if peer.id.starts_with("S-") {
                let position = blocks.binary_search_by_key(&peer.id, |other| other.switch.id);
                let position = position.map_err(|_| peer.error(CUT_OFF))?;
                if !blocks[position].peers.iter().any(|back| back.id == block.switch.id) {
                    return Err(peer.error(CUT_OFF));
                }
                switch.neighbours.insert(position);
            }
        }
        switches.push(switch);
    }
    Ok(switches)
}

fn blocks(text: &str) -> Result<Vec<Block<'_>>, Error> {
    let mut blocks = Vec::new();
    let mut is_in_switch = false;
    for (line, number) in text.lines().zip(1..) {
        match first_word(line) {
            "Switch" => {
                blocks.push(Block { switch: Device::parse(line, number)?, peers: Vec::new() });
                is_in_switch = true;
            }
            "Ca" | "Rt" => is_in_switch = false,
            word if is_in_switch && is_port(word) => {
                let Some(block) = blocks.last_mut() else { continue };
                if block.peers.len() == MAX_PORTS {
                    return Err(block.switch.error(&format!("has over {MAX_PORTS} ports")));
                }
                block.peers.push(Device::parse(line, number)?);
            }
            _ => {}
        }
    }
    Ok(blocks)
}

fn first_word(line: &str) -> &str {
    line.split_whitespace().next().unwrap_or_default()
}

/// Whether a word starts like `[12]`. A shell's prompt may start with a bracket too.
fn is_port(word: &str) -> bool {
    word.strip_prefix('[').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

impl<'a> Device<'a> {
    /// Reads the quoted id before the line's `#`, and the quoted description after it.
    fn parse(text: &'a str, line: usize) -> Result<Self, Error> {
        let parts = text.split_once('#');
        match parts.map(|(before, after)| (quoted(before), quoted(after))) {
            Some((Some(id), Some(description))) if is_id(id) => Ok(Self { id, description, line }),
            _ => Err(Error::invalid(
                line_location(line),
                "it needs a GUID such as \"S-2c5e…\", then `#` and a description in quotes; pass \
                 the output of `ibnetdiscover` with its lines whole",
            )),
        }
    }

    fn error(&self, predicate: &str) -> Error {
        let problem = format!("the switch {} {predicate}", excerpt(self.id));
        Error::invalid(line_location(self.line), problem)
    }
}

/// The text between the first quote and the last.
fn quoted(text: &str) -> Option<&str> {
    let (_, rest) = text.split_once('"')?;
    Some(rest.rsplit_once('"')?.0)
}

fn is_id(id: &str) -> bool {
    let Some(("S" | "H" | "R", guid)) = id.split_once('-') else { return false };
    guid.len() == 16 && guid.bytes().all(|byte| byte.is_ascii_hexdigit())
}
