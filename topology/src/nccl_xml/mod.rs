//! NCCL's topology XML: a dump (`NCCL_TOPO_DUMP_FILE`) or a vendor's file (`NCCL_TOPO_FILE`).
//!
//! The elements nest as the hardware does: `system`, `cpu`, a `pci` for each switch and card, and
//! inside a card `gpu` with its `nvlink`s, or `nic` with its `net`s. A dump from an NVLink domain
//! has the `cpu`s of all of its hosts, of which `hosts` picks one.

mod attributes;
mod builder;
mod gpus;
mod hosts;
mod nics;

use quick_xml::Reader;
use quick_xml::events::Event;

use crate::error::Error;
use crate::graph::Topology;
use crate::syntax;
use crate::text::REPLACED_BYTE;
use crate::warning::Warning;
use attributes::Attributes;
use builder::NodeBuilder;
use hosts::Hosts;

pub(crate) fn is_xml(text: &str) -> bool {
    text.contains("<system") && text.contains("<cpu")
}

/// Whether the text has nothing around the XML but its own prologue and comments.
pub(crate) fn stands_alone(text: &str) -> bool {
    text.trim().starts_with('<') && text.trim().ends_with('>')
}

/// Reads one host. `host` is its `host_hash`, which a file with only one host does not need.
pub(crate) fn parse(
    text: &str,
    host: Option<&str>,
    warnings: &mut Vec<Warning>,
) -> Result<Topology, Error> {
    // All that is read here is ASCII, so a byte that was not UTF-8 is in a comment or between
    // attributes, as a code page's no-break space is.
    let text = &text.replace(REPLACED_BYTE, " ");
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let mut builder = NodeBuilder::default();
    let mut hosts = Hosts::new(host);
    loop {
        let event = reader
            .read_event()
            .map_err(|error| error_at(text, reader.error_position(), &error.to_string()))?;
        let position = reader.buffer_position();
        let error_here = |problem: String| error_at(text, position, &problem);
        match event {
            Event::Start(element) => {
                let name = element.name();
                let attributes = Attributes::new(&element).map_err(error_here)?;
                if builder::is_of_amd_gpu(name.as_ref(), &attributes) {
                    return Err(Error::AmdGpus);
                }
                if hosts.is_chosen(attributes.get("host_hash")) {
                    builder.open(name.as_ref(), &attributes).map_err(error_here)?;
                } else {
                    reader.read_to_end(name).map_err(|error| error_here(error.to_string()))?;
                }
            }
            Event::End(element) if element.name().as_ref() == "system" => {
                if is_xml(&text[position as usize..]) {
                    let problem = "a second `<system>` follows; pass one node's file";
                    return Err(error_at(text, position, problem));
                }
                hosts.check()?;
                return builder.into_topology(warnings);
            }
            Event::End(_) => builder.close(),
            Event::Eof => {
                let problem = "the file is cut off before `</system>`; pass all of it";
                return Err(error_at(text, position, problem));
            }
            _ => {}
        }
    }
}

fn error_at(text: &str, byte_offset: u64, problem: &str) -> Error {
    let before = &text.as_bytes()[..text.len().min(byte_offset as usize)];
    let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
    syntax::syntax_error("XML", format!("line {line}: {problem}"))
}
