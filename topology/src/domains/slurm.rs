//! Slurm's `topology.conf`, for its tree and block plugins.

use super::{Definition, Level, hostlist};
use crate::error::{Error, excerpt};
use crate::text::{NOT_UTF8, REPLACED_BYTE};
use crate::warning::Warning;

pub(super) fn is_slurm(text: &str) -> bool {
    const NAME_KEYS: [&str; 3] = ["SwitchName", "BlockName", "RingName"];
    let mut first_keys = text.lines().filter_map(|line| Some(line.split_once('=')?.0.trim()));
    first_keys.any(|key| NAME_KEYS.iter().any(|known| key.eq_ignore_ascii_case(known)))
}

pub(super) fn read(text: &str, warnings: &mut Vec<Warning>) -> Result<Vec<Definition>, Error> {
    let mut conf = TopologyConf::default();
    let mut statement = String::new();
    let mut statement_start = None;
    // The empty line at the end completes a statement that a last backslash left open.
    for (line, number) in text.lines().chain([""]).zip(1..) {
        if line.starts_with("```") {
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
        conf.add(&statement, first_line)
            .map_err(|problem| Error::invalid(location(first_line), problem))?;
        statement.clear();
        statement_start = None;
    }

    if conf.block_count > 0 {
        warnings.push(Warning::new(
            "Slurm does not say what joins a block, so blocks are taken as racks; \
             if they are NVLink domains, dump them as YAML and set `level: nvlink`",
        ));
        conf.group_blocks();
    }
    Ok(conf.definitions)
}

fn location(line: usize) -> String {
    format!("line {line}")
}

#[derive(Default)]
struct TopologyConf {
    definitions: Vec<Definition>,
    /// How many of the definitions are blocks, not switches.
    block_count: usize,
    /// The values of `BlockSizes`, and the line that gives them.
    block_sizes: Vec<u32>,
    block_sizes_line: usize,
}

impl TopologyConf {
    fn add(&mut self, text: &str, line: usize) -> Result<(), String> {
        let statement = Statement::parse(text)?;
        if let Some(sizes) = statement.block_sizes {
            self.block_sizes = parse_block_sizes(sizes)?;
            self.block_sizes_line = line;
        }
        let has_members = statement.nodes.is_some() || statement.switches.is_some();
        let Some(name) = statement.name else {
            if has_members {
                return Err("the line needs a SwitchName or a BlockName".into());
            }
            return Ok(());
        };
        hostlist::check_name(name)?;
        if statement.is_block {
            self.block_count += 1;
        } else if !has_members {
            let name = excerpt(name);
            return Err(format!(
                "the switch `{name}` needs Nodes or Switches; is the file cut off?"
            ));
        }

        self.definitions.push(Definition {
            location: location(line),
            name: name.to_owned(),
            level: if statement.switches.is_some() { Level::Spine } else { Level::Rack },
            nodes: statement.nodes.into_iter().map(str::to_owned).collect(),
            domains: statement.switches.into_iter().map(str::to_owned).collect(),
        });
        if self.block_count > 0 && self.block_count < self.definitions.len() {
            return Err("the file has both switches and blocks; Slurm takes one kind".into());
        }
        Ok(())
    }

    /// Adds domains for each further block size, which joins neighbours of the size before it.
    fn group_blocks(&mut self) {
        let mut names: Vec<String> =
            self.definitions.iter().map(|block| block.name.clone()).collect();
        for &[smaller, larger] in self.block_sizes.array_windows() {
            let mut group_names = Vec::new();
            for (index, members) in names.chunks((larger / smaller) as usize).enumerate() {
                let name = format!("blocks-of-{larger}.{index}");
                group_names.push(name.clone());
                self.definitions.push(Definition {
                    location: location(self.block_sizes_line),
                    name,
                    level: Level::Spine,
                    nodes: Vec::new(),
                    domains: members.to_vec(),
                });
            }
            names = group_names;
        }
    }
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
}

fn parse_block_sizes(list: &str) -> Result<Vec<u32>, String> {
    const PROBLEM: &str =
        "each of BlockSizes must be a power of two times the one before, like 18,36,144";
    let mut sizes: Vec<u32> = Vec::new();
    for text in list.split(',') {
        let Ok(size @ 1..) = text.trim().parse::<u32>() else { return Err(PROBLEM.into()) };
        if let Some(&previous) = sizes.last() {
            let factor = size / previous;
            if !size.is_multiple_of(previous) || factor < 2 || !factor.is_power_of_two() {
                return Err(PROBLEM.into());
            }
        }
        sizes.push(size);
    }
    Ok(sizes)
}

/// Splits `Key=value Key="a value"`. A value runs up to the next key, so spaces in it do no harm.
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
    while let Some(piece) = pieces.next() {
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
