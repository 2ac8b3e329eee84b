//! Slurm's `topology.conf`, for its tree and block plugins.

use super::{Draft, Level};
use crate::error::{Error, Warning, excerpt};
use crate::text::{NOT_UTF8, REPLACED_BYTE};

pub(super) fn is_slurm(text: &str) -> bool {
    let keys = ["SwitchName", "BlockName", "RingName"];
    let mut first_keys = text.lines().filter_map(|line| Some(line.split_once('=')?.0.trim()));
    first_keys.any(|key| keys.iter().any(|known| key.eq_ignore_ascii_case(known)))
}

pub(super) fn read(text: &str, warnings: &mut Vec<Warning>) -> Result<Vec<Draft>, Error> {
    let mut file = File::default();
    let mut statement = String::new();
    let mut first_line = None;
    // The empty line at the end completes a statement that a last backslash left open.
    for (line, number) in
        text.lines().chain([""]).zip(1..).filter(|(line, _)| !line.starts_with("```"))
    {
        let line = line.split('#').next().unwrap_or_default().trim_end();
        let place = *first_line.get_or_insert(number);
        statement.push_str(line.strip_suffix('\\').unwrap_or(line));
        if !line.ends_with('\\') {
            let place = || format!("line {place}");
            file.take(&statement, place).map_err(|problem| Error::invalid(place(), problem))?;
            statement.clear();
            first_line = None;
        }
    }
    if file.blocks > 0 {
        warnings.push(Warning::new(
            "Slurm does not say what joins a block, so blocks are taken as racks; \
             if they are NVLink domains, dump them as YAML and set `level: nvlink`",
        ));
        file.group_blocks();
    }
    Ok(file.drafts)
}

#[derive(Default)]
struct File {
    drafts: Vec<Draft>,
    blocks: usize,
    /// Where `BlockSizes` stands, and its values.
    block_sizes: Option<(String, Vec<u32>)>,
}

impl File {
    fn take(&mut self, statement: &str, place: impl Fn() -> String) -> Result<(), String> {
        if statement.contains(REPLACED_BYTE) {
            return Err(format!("it {NOT_UTF8}"));
        }
        let (mut name, mut nodes, mut switches, mut sizes, mut speed) =
            (None, None, None, None, None);
        let mut is_block = false;
        for (key, value) in pairs(statement)? {
            let key_name = key.to_ascii_lowercase();
            is_block |= key_name == "blockname";
            let field = match key_name.as_str() {
                "switchname" | "blockname" => &mut name,
                "nodes" => &mut nodes,
                "switches" => &mut switches,
                "blocksizes" => &mut sizes,
                "linkspeed" => &mut speed,
                _ => {
                    return Err(format!(
                        "unknown key `{}`; the keys of trees and blocks are SwitchName, Switches, BlockName, BlockSizes, Nodes and LinkSpeed",
                        excerpt(key)
                    ));
                }
            };
            if field.replace(value.to_owned()).is_some() {
                return Err(format!(
                    "`{key}` is given twice; put each switch or block on a line of its own"
                ));
            }
        }
        if let Some(sizes) = sizes {
            self.block_sizes = Some((place(), block_sizes(&sizes)?));
        }
        let Some(name) = name else {
            return if nodes.or(switches).is_none() {
                Ok(())
            } else {
                Err("the line needs a SwitchName or a BlockName".into())
            };
        };
        super::hosts::check_name(&name)?;
        if !is_block && nodes.is_none() && switches.is_none() {
            return Err(format!(
                "the switch `{}` needs Nodes or Switches; is the file cut off?",
                excerpt(&name)
            ));
        }
        self.blocks += usize::from(is_block);
        let level = if switches.is_some() { Level::Spine } else { Level::Rack };
        self.drafts.push(Draft {
            place: place(),
            name,
            level,
            nodes: Vec::from_iter(nodes),
            domains: Vec::from_iter(switches),
        });
        if self.blocks > 0 && self.blocks < self.drafts.len() {
            return Err("the file has both switches and blocks; Slurm takes one kind".into());
        }
        Ok(())
    }

    /// Each further block size joins neighbouring blocks of the size before it.
    fn group_blocks(&mut self) {
        let Some((place, sizes)) = self.block_sizes.take() else { return };
        let mut names: Vec<String> = self.drafts.iter().map(|draft| draft.name.clone()).collect();
        for step in sizes.windows(2) {
            let group = |(index, members): (usize, &[String])| Draft {
                place: place.clone(),
                name: format!("blocks-of-{}.{index}", step[1]),
                level: Level::Spine,
                nodes: Vec::new(),
                domains: members.to_vec(),
            };
            let groups: Vec<Draft> =
                names.chunks((step[1] / step[0]) as usize).enumerate().map(group).collect();
            names = groups.iter().map(|group| group.name.clone()).collect();
            self.drafts.extend(groups);
        }
    }
}

fn block_sizes(list: &str) -> Result<Vec<u32>, String> {
    let sizes: Option<Vec<u32>> =
        list.split(',').map(|size| size.trim().parse().ok().filter(|&size| size > 0)).collect();
    let doubles = |step: &[u32]| {
        step[1] > step[0]
            && step[1].is_multiple_of(step[0])
            && (step[1] / step[0]).is_power_of_two()
    };
    let problem = "each of BlockSizes must be a power of two times the one before, like 18,36,144";
    sizes.filter(|sizes| sizes.windows(2).all(doubles)).ok_or_else(|| problem.into())
}

/// Splits `Key=value Key="a value"`. A value runs up to the next key, so spaces in it do no harm.
fn pairs(statement: &str) -> Result<Vec<(&str, &str)>, String> {
    let mut pieces = statement.split('=').map(str::trim).peekable();
    let mut key = pieces.next().unwrap_or_default();
    if !key.is_empty() && pieces.peek().is_none() {
        return Err(format!(
            "`{}` is not `Key=value`; paste any included file in its place",
            excerpt(key)
        ));
    }
    let mut pairs = Vec::new();
    while let Some(piece) = pieces.next() {
        let (value, next_key) = match pieces.peek() {
            Some(_) => piece.rsplit_once(char::is_whitespace).unwrap_or(("", piece)),
            None => (piece, ""),
        };
        match value.trim().trim_matches('"') {
            "" => return Err(format!("`{}` has no value", excerpt(key))),
            value => pairs.push((key, value)),
        }
        key = next_key;
    }
    Ok(pairs)
}
