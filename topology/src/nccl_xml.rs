//! NCCL's topology XML: a dump (`NCCL_TOPO_DUMP_FILE`) or a vendor's file (`NCCL_TOPO_FILE`).
//!
//! The elements nest as the hardware does: `system`, `cpu`, a `pci` for each switch and card, and
//! inside a card `gpu` with its `nvlink`s, or `nic` with its `net`s.

use std::ffi::c_ulong;
use std::rc::Rc;

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use crate::device::{Gpu, MAX_NICS, Nic};
use crate::error::{Error, excerpt};
use crate::graph::{MAX_GPUS, Topology};
use crate::limits::MAX_NVLINKS;
use crate::link::LinkType;
use crate::pci::{Address, NvLinks, Place};
use crate::text::REPLACED_BYTE;
use crate::warning::Warning;
use crate::{id_list, syntax};

const MAX_DEPTH: usize = 32;
const MAX_ATTRIBUTES: usize = 64;
const MAX_NVLINK_TARGETS: usize = 256;
/// Words of 32 bits, enough for 8,192 CPUs.
const MAX_CPU_MASK_WORDS: usize = 256;
const GIGATRANSFERS_BY_GENERATION: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];

const NVIDIA_VENDOR: &str = "0x10de";
const NETWORK_CLASS_PREFIX: &str = "0x02";
const DISPLAY_CLASS_PREFIX: &str = "0x03";
const PCI_BRIDGE_CLASS_PREFIX: &str = "0x0604";
/// The next class, 0x068001, is a POWER9 CPU, which joins no two GPUs.
const NVSWITCH_CLASS: &str = "0x068000";

pub(crate) fn is_xml(text: &str) -> bool {
    text.contains("<system") && text.contains("<cpu")
}

/// Whether the text has nothing around the XML but its own prologue and comments.
pub(crate) fn stands_alone(text: &str) -> bool {
    text.trim().starts_with('<') && text.trim().ends_with('>')
}

pub(crate) fn parse(text: &str, warnings: &mut Vec<Warning>) -> Result<Topology, Error> {
    // All that is read here is ASCII, so a byte that was not UTF-8 is in a comment or between
    // attributes, as a code page's no-break space is.
    let text = &text.replace(REPLACED_BYTE, " ");
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let mut builder = NodeBuilder::default();
    loop {
        let event = reader
            .read_event()
            .map_err(|error| error_at(text, reader.error_position(), &error.to_string()))?;
        let position = reader.buffer_position();
        match event {
            Event::Start(element) => {
                builder.open(&element).map_err(|problem| error_at(text, position, &problem))?;
            }
            Event::End(element) if element.name().as_ref() == "system" => {
                if is_xml(&text[position as usize..]) {
                    let problem = "a second `<system>` follows; pass one node's file";
                    return Err(error_at(text, position, problem));
                }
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

/// Identifies a CPU or a switch: the number of its element in the file.
type ElementId = usize;

struct XmlGpu {
    gpu: Gpu,
    address: Address,
    place: Place<ElementId>,
    nvlinks: NvLinks,
    /// Whether the card has a `gpu` element, which only the GPUs that NCCL used have.
    was_used: bool,
    /// The index that the `gpu` element gives.
    dev: Option<usize>,
}

struct XmlNic {
    device: Option<String>,
    place: Place<ElementId>,
}

/// What holds for everything inside an element.
#[derive(Default)]
struct Scope {
    place: Place<ElementId>,
    /// The affinities of the enclosing CPU.
    cpu_affinity: Option<String>,
    numa: Option<String>,
    /// The narrowest PCIe link on the way from the CPU.
    pcie_width: Option<u32>,
    /// The enclosing GPU card, as a position in [`NodeBuilder::gpus`].
    gpu: Option<usize>,
    /// The enclosing network card, as a position in [`NodeBuilder::nics`].
    nic: Option<usize>,
}

#[derive(Default)]
struct NodeBuilder {
    /// One for each open element. An element that changes nothing shares its parent's.
    scopes: Vec<Rc<Scope>>,
    /// The element that was opened last.
    element: ElementId,
    gpus: Vec<XmlGpu>,
    nics: Vec<XmlNic>,
}

impl NodeBuilder {
    fn open(&mut self, element: &BytesStart) -> Result<(), String> {
        let attributes = Attributes::new(element)?;
        let mut scope = self.scopes.last().cloned().unwrap_or_default();
        self.element += 1;
        match element.name().as_ref() {
            "cpu" => scope = Rc::new(self.open_cpu(&attributes)?),
            "pci" => scope = self.open_pci(&attributes, scope)?,
            "gpu" => self.open_gpu(&attributes, &scope)?,
            "nvlink" => self.open_nvlink(&attributes, &scope)?,
            "net" => self.open_net(&attributes, &scope),
            _ => {}
        }
        self.scopes.push(scope);
        if self.scopes.len() > MAX_DEPTH {
            return Err(format!("elements are nested over {MAX_DEPTH} deep"));
        }
        if self.gpus.len() > MAX_GPUS || self.nics.len() > MAX_NICS {
            return Err(format!("a node may have at most {MAX_GPUS} GPUs and {MAX_NICS} NICs"));
        }
        Ok(())
    }

    fn close(&mut self) {
        self.scopes.pop();
    }

    fn open_cpu(&self, attributes: &Attributes) -> Result<Scope, String> {
        let mask = attributes.parse("affinity", "a CPU mask in hexadecimal", parse_cpu_mask)?;
        let numa = attributes.parse("numaid", "a number", |id| id.parse::<i16>().ok())?;
        // NCCL does not tell a CPU's host bridges apart.
        let place =
            Place { socket: Some(self.element), host_bridge: self.element, switches: Vec::new() };
        Ok(Scope {
            place,
            cpu_affinity: mask.and_then(|mask| id_list::from_mask(&mask)),
            numa: numa.filter(|&id| id >= 0).map(|id| id.to_string()),
            ..Scope::default()
        })
    }

    fn open_pci(&mut self, attributes: &Attributes, outer: Rc<Scope>) -> Result<Rc<Scope>, String> {
        let class = attributes.get("class").unwrap_or_default();
        let is_nvidia = attributes
            .get("vendor")
            .is_none_or(|vendor| vendor.eq_ignore_ascii_case(NVIDIA_VENDOR));
        let width = attributes.parse("link_width", "a number", |width| width.parse().ok())?;
        let width = width.filter(|&width| width > 0);
        let narrowest = width.into_iter().chain(outer.pcie_width).min();

        let mut scope = Scope { place: outer.place.clone(), ..Scope::default() };
        if class.starts_with(DISPLAY_CLASS_PREFIX) && is_nvidia {
            let gpu = Gpu {
                cpu_affinity: outer.cpu_affinity.clone(),
                numa: outer.numa.clone(),
                pcie_generation: attributes.get("link_speed").and_then(parse_generation),
                pcie_width: narrowest,
                pcie_max_width: if width == narrowest { None } else { width },
                ..Gpu::default()
            };
            scope.gpu = Some(self.gpus.len());
            self.add_gpu(gpu, attributes, &outer.place)?;
        } else if class.starts_with(NETWORK_CLASS_PREFIX) {
            scope.nic = Some(self.nics.len());
            self.nics.push(XmlNic { device: None, place: outer.place.clone() });
        } else if class.starts_with(PCI_BRIDGE_CLASS_PREFIX) {
            scope.place.switches.push(self.element);
            scope.cpu_affinity = outer.cpu_affinity.clone();
            scope.numa = outer.numa.clone();
            scope.pcie_width = narrowest;
        } else {
            return Ok(outer);
        }
        Ok(Rc::new(scope))
    }

    fn add_gpu(
        &mut self,
        mut gpu: Gpu,
        attributes: &Attributes,
        place: &Place<ElementId>,
    ) -> Result<(), String> {
        let address = attributes.parse("busid", "a PCI address", Address::parse)?;
        let address = address.ok_or("a GPU has no `busid`")?;
        if self.gpus.iter().any(|other| other.address == address) {
            return Err(format!("two GPUs have the address {address}; pass one node's file"));
        }
        gpu.pci_address = Some(address.to_string());
        self.gpus.push(XmlGpu {
            gpu,
            address,
            place: place.clone(),
            nvlinks: NvLinks::default(),
            was_used: false,
            dev: None,
        });
        Ok(())
    }

    fn open_gpu(&mut self, attributes: &Attributes, scope: &Scope) -> Result<(), String> {
        let position = scope.gpu.ok_or("a `gpu` stands outside any NVIDIA card's `pci`")?;
        let card = &mut self.gpus[position];
        card.was_used = true;
        card.dev = attributes.parse("dev", "a number", |dev| dev.parse().ok())?;
        Ok(())
    }

    fn open_nvlink(&mut self, attributes: &Attributes, scope: &Scope) -> Result<(), String> {
        let position = scope.gpu.ok_or("an `nvlink` stands outside any GPU")?;
        let count = attributes.parse("count", "a count of NVLinks", parse_nvlink_count)?;
        let count = count.ok_or("an `nvlink` has no `count`")?;
        let links = &mut self.gpus[position].nvlinks;
        if attributes.get("tclass") == Some(NVSWITCH_CLASS) {
            links.to_switch = links.to_switch.saturating_add(count);
        } else if let Some(target) = attributes.parse("target", "a PCI address", Address::parse)? {
            links.direct.push((target, count));
        }
        if links.direct.len() > MAX_NVLINK_TARGETS {
            return Err(format!("a GPU has over {MAX_NVLINK_TARGETS} `nvlink` elements"));
        }
        Ok(())
    }

    /// The first `net` of a network card names the card. Any other is a NIC of its own.
    fn open_net(&mut self, attributes: &Attributes, scope: &Scope) {
        let device = attributes.get("name").map(str::to_owned);
        match scope.nic {
            Some(card) if self.nics[card].device.is_none() => self.nics[card].device = device,
            _ => self.nics.push(XmlNic { device, place: scope.place.clone() }),
        }
    }

    fn into_topology(self, warnings: &mut Vec<Warning>) -> Result<Topology, Error> {
        let mut cards = self.gpus;
        cards.sort_by_key(|card| card.address);
        warnings.extend(warn_of_unused_gpus(&cards));
        warnings.extend(warn_of_renumbering(&cards));

        let mut nics = Vec::new();
        for (index, nic) in self.nics.into_iter().enumerate() {
            let links = cards.iter().map(|card| card.place.path_to(&nic.place)).collect();
            nics.push(Nic { name: format!("NIC{index}"), device: nic.device, links });
        }
        let gpus = cards.iter().map(|card| card.gpu.clone()).collect();
        Topology::from_matrix(gpus, nics, |a, b| link(&cards[a], &cards[b]).into(), warnings)
    }
}

fn link(a: &XmlGpu, b: &XmlGpu) -> LinkType {
    let nvlink = NvLinks::between([(&a.nvlinks, Some(a.address)), (&b.nvlinks, Some(b.address))]);
    nvlink.unwrap_or_else(|| a.place.path_to(&b.place))
}

fn warn_of_unused_gpus(cards: &[XmlGpu]) -> Option<Warning> {
    let unused = (0..cards.len()).filter(|&index| !cards[index].was_used);
    let unused: Vec<String> = unused.map(|index| format!("GPU{index}")).collect();
    if unused.is_empty() {
        return None;
    }
    if unused.len() == cards.len() {
        return Some(Warning::new(
            "this file has only the PCI tree, so any NVLinks are missing; \
             NCCL_TOPO_DUMP_FILE gives one with them",
        ));
    }
    Some(Warning::new(format!(
        "NCCL did not use {}, so the file shows neither that they work nor their NVLinks",
        unused.join(", ")
    )))
}

fn warn_of_renumbering(cards: &[XmlGpu]) -> Option<Warning> {
    for (index, card) in cards.iter().enumerate() {
        if let Some(dev) = card.dev
            && dev != index
        {
            return Some(Warning::new(format!(
                "GPUs are numbered from 0 by PCI address, so the file's dev {dev} is GPU{index} \
                 here; dump from a job that has all of the node's GPUs"
            )));
        }
    }
    None
}

/// The attributes of one element. An empty value counts as absent.
struct Attributes(Vec<Attribute>);

struct Attribute {
    name: String,
    value: String,
}

impl Attributes {
    fn new(element: &BytesStart) -> Result<Self, String> {
        let mut attributes = Vec::new();
        for attribute in element.attributes() {
            let attribute = attribute.map_err(|error| error.to_string())?;
            let name: &str = attribute.key.as_ref();
            if attributes.len() == MAX_ATTRIBUTES {
                return Err(format!("an element has over {MAX_ATTRIBUTES} attributes"));
            }
            attributes.push(Attribute { name: name.into(), value: attribute.value.trim().into() });
        }
        Ok(Self(attributes))
    }

    fn get(&self, name: &str) -> Option<&str> {
        let attribute = self.0.iter().find(|attribute| attribute.name == name)?;
        if attribute.value.is_empty() { None } else { Some(&attribute.value) }
    }

    /// Reads an attribute if it is there. `expected` describes what `parse` accepts.
    fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(text) = self.get(name) else { return Ok(None) };
        match parse(text) {
            Some(value) => Ok(Some(value)),
            None => Err(format!("`{name}` is `{}`, not {expected}", excerpt(text))),
        }
    }
}

fn parse_nvlink_count(text: &str) -> Option<u8> {
    text.parse().ok().filter(|&count| count <= MAX_NVLINKS)
}

/// Reads comma-separated words of 32 bits, the highest first, into a kernel-style mask.
fn parse_cpu_mask(text: &str) -> Option<Vec<c_ulong>> {
    const WORDS_PER_LONG: usize = size_of::<c_ulong>() / size_of::<u32>();
    let word_count = text.split(',').count();
    if word_count > MAX_CPU_MASK_WORDS {
        return None;
    }
    let mut mask = vec![0; word_count.div_ceil(WORDS_PER_LONG)];
    for (index, word) in text.rsplit(',').enumerate() {
        let word = u32::from_str_radix(word, 16).ok()?;
        mask[index / WORDS_PER_LONG] |= c_ulong::from(word) << (32 * (index % WORDS_PER_LONG));
    }
    Some(mask)
}

/// Reads the PCIe generation from a speed such as `16.0 GT/s PCIe`.
fn parse_generation(speed: &str) -> Option<u32> {
    let gigatransfers: f64 = speed.split([' ', 'G']).next()?.parse().ok()?;
    let index = GIGATRANSFERS_BY_GENERATION.iter().position(|&known| known == gigatransfers)?;
    Some(index as u32 + 1)
}
