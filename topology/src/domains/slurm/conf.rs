//! Slurm's `topology.conf`, and what `scontrol show topology` prints in the same syntax.

use super::{BAD_BLOCK_SIZES, SlurmTopology, Unit};
use crate::domains::{Definition, line_location};
use crate::error::{Error, excerpt};
use crate::text::{NOT_UTF8, REPLACED_BYTE};
use crate::warning::Warning;

/// More than there are keys, so that a longer statement shows a wrong key within this many pairs.
const MAX_PAIRS: usize = 16;

pub(in crate::domains) fn is_conf(text: &str) -> bool {
    const NAME_KEYS: [&str; 3] = ["SwitchName", "BlockName", "RingName"];
    let mut first_keys = text.lines().filter_map(|line| Some(line.split_once('=')?.0.trim()));
    first_keys.any(|key| NAME_KEYS.iter().any(|known| key.eq_ignore_ascii_case(known)))
}

pub(in crate::domains) fn read(
    text: &str,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<Definition>, Error> {
    let mut topology = SlurmTopology::default();
    let mut statement = String::new();
    let mut statement_start = None;
    // The empty line at the end completes a statement that a last backslash left open.
    for (line, number) in text.lines().chain([""]).zip(1..) {
        if line.starts_with("```") || line.contains("scontrol show topo") && !line.contains('=') {
            continue;
        }
        let first_line = statement_start.unwrap_or(number);
        let without_comment = line.split('#').next().unwrap_or_default().trim_end();
        if let Some(continued) = without_comment.strip_suffix('\\') {
            statement.push_str(continued);
            statement_start = Some(first_line);
            continue;
        }
        statement.push_str(without_comment);
        Statement::parse(&statement)
            .and_then(|statement| statement.add_to(&mut topology, first_line))
            .map_err(|problem| Error::invalid(line_location(first_line), problem))?;
        statement.clear();
        statement_start = None;
    }
    Ok(topology.finish(warnings))
}

/// The values of one line, with its continuations.
#[derive(Default)]
struct Statement<'a> {
    /// `SwitchName` or `BlockName`.
    name: Option<&'a str>,
    is_block: bool,
    nodes: Option<&'a str>,
    switches: Option<&'a str>,
    block_sizes: Option<&'a str>,
    /// Accepted but not used.
    link_speed: Option<&'a str>,

    // Only `scontrol` prints the rest.
    level: Option<&'a str>,
    aggregated_block: Option<&'a str>,
    block_size: Option<&'a str>,
    /// Accepted but not used.
    block_index: Option<&'a str>,
}

impl<'a> Statement<'a> {
    fn parse(text: &'a str) -> Result<Self, String> {
        let mut statement = Self::default();
        for (key, value) in key_value_pairs(text)? {
            if key.contains(REPLACED_BYTE) || value.contains(REPLACED_BYTE) {
                return Err(format!("it {NOT_UTF8}"));
            }
            let field = match key.to_ascii_lowercase().as_str() {
                "switchname" => &mut statement.name,
                "blockname" => {
                    statement.is_block = true;
                    &mut statement.name
                }
                "nodes" => &mut statement.nodes,
                "switches" => &mut statement.switches,
                "blocksizes" => &mut statement.block_sizes,
                "linkspeed" => &mut statement.link_speed,
                "level" => &mut statement.level,
                "aggregatedblock" => &mut statement.aggregated_block,
                "blocksize" => &mut statement.block_size,
                "blockindex" => &mut statement.block_index,
                _ => {
                    return Err(format!(
                        "unknown key `{}`; the keys of trees and blocks are SwitchName, Switches, \
                         BlockName, BlockSizes, Nodes and LinkSpeed",
                        excerpt(key)
                    ));
                }
            };
            if field.is_some() {
                return Err(format!(
                    "`{key}` is given twice; put each switch or block on a line of its own"
                ));
            }
            *field = Some(value);
        }
        Ok(statement)
    }

    fn add_to(self, topology: &mut SlurmTopology, line: usize) -> Result<(), String> {
        if let Some(sizes) = self.block_sizes(&topology.block_sizes)? {
            topology.set_block_sizes(sizes, line_location(line))?;
        }
        // An aggregated block joins neighbours, so its size says all that there is to know.
        if self.aggregated_block.is_some() {
            return Ok(());
        }
        let Some(name) = self.name else {
            if self.nodes.is_some() || self.switches.is_some() {
                return Err("the line needs a SwitchName or a BlockName".into());
            }
            return Ok(());
        };

        let mut unit =
            Unit { name, is_block: self.is_block, nodes: self.nodes, switches: self.switches };
        // Above the leaves, `scontrol` repeats the nodes of all the switches below.
        if self.level.is_some_and(|level| level != "0") {
            if self.switches.is_none() {
                let name = excerpt(name);
                return Err(format!(
                    "the switch `{name}` is above the leaves but has no Switches; is the line cut \
                     off? Unset SLURM_TOPO_LEN"
                ));
            }
            unit.nodes = None;
        }
        topology.add(&unit, line_location(line))
    }

    /// The block sizes, if this line changes those that are `known`. `topology.conf` lists them
    /// all at once, and `scontrol` gives each block's own, smallest first.
    fn block_sizes(&self, known: &[u32]) -> Result<Option<Vec<u32>>, String> {
        let parse = |size: &str| size.trim().parse::<u32>().map_err(|_| BAD_BLOCK_SIZES.to_owned());
        if let Some(list) = self.block_sizes {
            return list.split(',').map(parse).collect::<Result<_, _>>().map(Some);
        }
        let Some(size) = self.block_size else { return Ok(None) };
        if self.name.is_none() && self.aggregated_block.is_none() {
            return Err("`BlockSize` is one block's; write `BlockSizes`".into());
        }
        let size = parse(size)?;
        Ok((!known.contains(&size)).then(|| [known, &[size]].concat()))
    }
}

/// Splits `Key=value Key="a value"`. A value runs up to the next key, so spaces in it do no harm.
/// Stops after [`MAX_PAIRS`].
fn key_value_pairs(statement: &str) -> Result<Vec<(&str, &str)>, String> {
    // Between two equals signs stand a value and the next key.
    let mut pieces = statement.split('=').map(str::trim).peekable();
    let mut key = pieces.next().unwrap_or_default();
    if !key.is_empty() && pieces.peek().is_none() {
        return Err(format!(
            "`{}` is not `Key=value`; paste any included file in its place",
            excerpt(key)
        ));
    }
    // Right before a key, a byte that was not UTF-8 can only be a code page's no-break space.
    let is_space = |c: char| c.is_whitespace() || c == REPLACED_BYTE;
    let mut pairs = Vec::new();
    while pairs.len() < MAX_PAIRS
        && let Some(piece) = pieces.next()
    {
        let (value, next_key) = match pieces.peek() {
            Some(_) => piece.rsplit_once(is_space).unwrap_or(("", piece)),
            None => (piece, ""),
        };
        let value = value.trim().trim_matches('"');
        if value.is_empty() {
            return Err(format!("`{}` has no value", excerpt(key)));
        }
        pairs.push((key, value));
        key = next_key;
    }
    Ok(pairs)
}
