//! NCCL's topology XML: a dump (`NCCL_TOPO_DUMP_FILE`) or a vendor's file (`NCCL_TOPO_FILE`).

use std::ffi::c_ulong;

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use crate::device::{Gpu, MAX_NICS, Nic};
use crate::error::{Error, Warning, excerpt};
use crate::graph::{MAX_GPUS, Topology};
use crate::id_list;
use crate::link::MAX_NVLINKS;
use crate::pci::{Address, NvLinks, Place};
use crate::text::{NOT_UTF8, REPLACED_BYTE};

const MAX_DEPTH: usize = 32;
const MAX_ATTRIBUTES: usize = 64;
const MAX_NVLINK_TARGETS: usize = 256;
const NVIDIA: &str = "0x10de";
const GIGATRANSFERS_BY_GENERATION: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];

pub(crate) fn is_xml(text: &str) -> bool {
    text.contains("<system") && text.contains("<cpu")
}

/// Whether nothing but XML's own prologue and comments can be around it.
pub(crate) fn stands_alone(text: &str) -> bool {
    text.trim().starts_with('<') && text.trim().ends_with('>')
}

pub(crate) fn parse(text: &str, warnings: &mut Vec<Warning>) -> Result<Topology, Error> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let mut machine = Machine::default();
    let error_at = |position: u64, problem: String| {
        let before = &text.as_bytes()[..text.len().min(position as usize)];
        let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
        crate::syntax::syntax_error("XML", format!("line {line}: {problem}"))
    };
    loop {
        let event = reader
            .read_event()
            .map_err(|error| error_at(reader.error_position(), error.to_string()))?;
        let outcome = match event {
            Event::Start(element) => machine.open(&element),
            Event::End(element) if element.name().as_ref() == "system" => {
                match is_xml(&text[reader.buffer_position() as usize..]) {
                    true => Err("a second `<system>` follows; pass one node's file".into()),
                    false => return machine.into_topology(warnings),
                }
            }
            Event::End(_) => {
                machine.close();
                Ok(())
            }
            Event::Eof => Err("the file is cut off before `</system>`; pass all of it".into()),
            _ => Ok(()),
        };
        outcome.map_err(|problem| error_at(reader.buffer_position(), problem))?;
    }
}

struct FoundGpu {
    gpu: Gpu,
    address: Address,
    place: Place<usize>,
    nvlinks: NvLinks,
    /// Whether it has a `gpu` element, and the number that gives it.
    described: Option<Option<usize>>,
}

/// What holds for everything inside an element.
#[derive(Clone, Default)]
struct Scope {
    place: Place<usize>,
    /// Holds the affinities of the enclosing CPU, and the narrowest PCIe link on the way from it.
    template: Gpu,
    gpu: Option<usize>,
    /// A NIC that is known only by its PCI class so far.
    unnamed_nic: Option<usize>,
}

#[derive(Default)]
struct Machine {
    scopes: Vec<std::rc::Rc<Scope>>,
    elements: usize,
    gpus: Vec<FoundGpu>,
    nics: Vec<(Option<String>, Place<usize>)>,
}

impl Machine {
    fn open(&mut self, element: &BytesStart) -> Result<(), String> {
        let attributes = Attributes::of(element)?;
        let mut shared = self.scopes.last().cloned().unwrap_or_default();
        self.elements += 1;
        match element.name().as_ref() {
            "cpu" => shared = self.cpu(&attributes)?.into(),
            "pci" => {
                if let Some(scope) = self.pci(&attributes, &shared)? {
                    shared = scope.into();
                }
            }
            "gpu" => {
                let found = &mut self.gpus
                    [shared.gpu.ok_or("a `gpu` stands outside any NVIDIA card's `pci`")?];
                found.described =
                    Some(attributes.parse("dev", "a number", |dev| dev.parse().ok())?);
            }
            "nvlink" => self.nvlink(&attributes, &shared)?,
            "net" => {
                let name = attributes.get("name").map(str::to_owned);
                match shared
                    .unnamed_nic
                    .map(|nic| &mut self.nics[nic].0)
                    .filter(|known| known.is_none())
                {
                    Some(unnamed) => *unnamed = name,
                    None => self.nics.push((name, shared.place.clone())),
                }
            }
            _ => {}
        }
        self.scopes.push(shared);
        if self.scopes.len() > MAX_DEPTH {
            return Err(format!("elements are nested over {MAX_DEPTH} deep"));
        } else if self.gpus.len() > MAX_GPUS || self.nics.len() > MAX_NICS {
            return Err(format!("a node may have at most {MAX_GPUS} GPUs and {MAX_NICS} NICs"));
        }
        Ok(())
    }

    fn close(&mut self) {
        self.scopes.pop();
    }

    fn cpu(&self, attributes: &Attributes) -> Result<Scope, String> {
        let cpu_affinity = attributes.parse("affinity", "a CPU mask in hexadecimal", cpu_mask)?;
        let numa = attributes.parse("numaid", "a number", |id| id.parse::<i16>().ok())?;
        let template = Gpu {
            cpu_affinity: cpu_affinity.and_then(|mask| id_list::from_mask(&mask)),
            numa: numa.filter(|&id| id >= 0).map(|id| id.to_string()),
            ..Gpu::default()
        };
        // NCCL does not tell a CPU's host bridges apart.
        let place =
            Place { socket: Some(self.elements), host_bridge: self.elements, switches: Vec::new() };
        Ok(Scope { place, template, ..Scope::default() })
    }

    fn pci(&mut self, attributes: &Attributes, outer: &Scope) -> Result<Option<Scope>, String> {
        let class = attributes.get("class").unwrap_or_default();
        let width = attributes
            .parse("link_width", "a number", |width| width.parse().ok())?
            .filter(|&width| width > 0);
        let narrowest = width.into_iter().chain(outer.template.pcie_width).min();
        let mut scope = Scope { place: outer.place.clone(), ..Scope::default() };
        if class.starts_with("0x03")
            && attributes.get("vendor").is_none_or(|vendor| vendor.eq_ignore_ascii_case(NVIDIA))
        {
            let address = attributes
                .parse("busid", "a PCI address", Address::parse)?
                .ok_or("a GPU has no `busid`")?;
            if self.gpus.iter().any(|other| other.address == address) {
                return Err(format!("two GPUs have the address {address}; pass one node's file"));
            }
            let gpu = Gpu {
                pci_address: Some(address.to_string()),
                pcie_generation: attributes.get("link_speed").and_then(generation),
                pcie_width: narrowest,
                pcie_max_width: width.filter(|_| width != narrowest),
                ..outer.template.clone()
            };
            scope.gpu = Some(self.gpus.len());
            self.gpus.push(FoundGpu {
                gpu,
                address,
                place: scope.place.clone(),
                nvlinks: NvLinks::default(),
                described: None,
            });
        } else if class.starts_with("0x02") {
            scope.unnamed_nic = Some(self.nics.len());
            self.nics.push((None, scope.place.clone()));
        } else if class.starts_with("0x0604") {
            scope.template = Gpu { pcie_width: narrowest, ..outer.template.clone() };
            scope.place.switches.push(self.elements);
        } else {
            return Ok(None);
        }
        Ok(Some(scope))
    }

    fn nvlink(&mut self, attributes: &Attributes, scope: &Scope) -> Result<(), String> {
        let links = &mut self.gpus[scope.gpu.ok_or("an `nvlink` stands outside any GPU")?].nvlinks;
        let count = attributes.parse("count", "a count of NVLinks", |count| {
            count.parse().ok().filter(|&count| count <= MAX_NVLINKS)
        })?;
        let count: u8 = count.ok_or("an `nvlink` has no `count`")?;
        // 0x068001 is a POWER9 CPU, which joins no two GPUs.
        if attributes.get("tclass") == Some("0x068000") {
            links.to_switch = links.to_switch.saturating_add(count);
        } else if let Some(target) = attributes.parse("target", "a PCI address", Address::parse)? {
            links.direct.push((target, count));
        }
        if links.direct.len() > MAX_NVLINK_TARGETS {
            return Err(format!("a GPU has over {MAX_NVLINK_TARGETS} `nvlink` elements"));
        }
        Ok(())
    }

    fn into_topology(mut self, warnings: &mut Vec<Warning>) -> Result<Topology, Error> {
        self.gpus.sort_by_key(|found| found.address);
        warnings.extend(doubts(&self.gpus));
        let nic = |(index, (device, place)): (usize, (_, Place<usize>))| Nic {
            name: format!("NIC{index}"),
            device,
            links: self.gpus.iter().map(|found| found.place.path_to(&place)).collect(),
        };
        let nics = self.nics.into_iter().enumerate().map(nic).collect();
        let link = |a: usize, b: usize| {
            let ends = [&self.gpus[a], &self.gpus[b]];
            let nvlink = NvLinks::between(ends.map(|end| (&end.nvlinks, Some(end.address))));
            nvlink.unwrap_or_else(|| ends[0].place.path_to(&ends[1].place)).into()
        };
        Topology::from_matrix(
            self.gpus.iter().map(|found| found.gpu.clone()).collect(),
            nics,
            link,
            warnings,
        )
    }
}

fn doubts(gpus: &[FoundGpu]) -> impl Iterator<Item = Warning> {
    let undescribed: Vec<String> = gpus
        .iter()
        .enumerate()
        .filter(|(_, found)| found.described.is_none())
        .map(|(index, _)| format!("GPU{index}"))
        .collect();
    let missing = match undescribed.len() {
        0 => None,
        all if all == gpus.len() => Some("this file has only the PCI tree, so any NVLinks are missing; NCCL_TOPO_DUMP_FILE gives one with them".into()),
        _ => Some(format!("NCCL did not use {}, so the file shows neither that they work nor their NVLinks", undescribed.join(", "))),
    };
    let renumbered = gpus.iter().enumerate().find_map(|(index, found)| {
        let dev = found.described.flatten().filter(|&dev| dev != index)?;
        Some(format!("GPUs are numbered from 0 by PCI address, so the file's dev {dev} is GPU{index} here; dump from a job that has all of the node's GPUs"))
    });
    missing.into_iter().chain(renumbered).map(Warning::new)
}

struct Attributes(Vec<(String, String)>);

impl Attributes {
    fn of(element: &BytesStart) -> Result<Self, String> {
        let pairs = element.attributes().take(MAX_ATTRIBUTES + 1).map(|attribute| {
            let attribute = attribute.map_err(|error| error.to_string())?;
            // A misread name would hide the attribute, and with `class` a whole GPU.
            if attribute.key.as_ref().contains(REPLACED_BYTE) {
                return Err(format!("the name of an attribute {NOT_UTF8}"));
            }
            Ok((attribute.key.as_ref().to_owned(), attribute.value.trim().to_owned()))
        });
        match pairs.collect::<Result<Vec<_>, String>>()? {
            pairs if pairs.len() > MAX_ATTRIBUTES => {
                Err(format!("an element has over {MAX_ATTRIBUTES} attributes"))
            }
            pairs => Ok(Self(pairs)),
        }
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|(key, value)| key == name && !value.is_empty())
            .map(|(_, value)| value.as_str())
    }

    fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let checked = |value| {
            parse(value).ok_or_else(|| format!("`{name}` is `{}`, not {expected}", excerpt(value)))
        };
        self.get(name).map(checked).transpose()
    }
}

/// Reads words of 32 bits, the highest first, for up to 8,192 CPUs.
fn cpu_mask(text: &str) -> Option<Vec<c_ulong>> {
    let words: Vec<u32> =
        text.rsplit(',').map(|word| u32::from_str_radix(word, 16).ok()).collect::<Option<_>>()?;
    let joined = |words: &[u32]| {
        words.iter().enumerate().map(|(at, &word)| c_ulong::from(word) << (32 * at)).sum()
    };
    (words.len() <= 256).then(|| words.chunks(size_of::<c_ulong>() / 4).map(joined).collect())
}

/// Reads `16.0 GT/s PCIe`.
fn generation(speed: &str) -> Option<u32> {
    let gigatransfers: f64 = speed.split([' ', 'G']).next()?.parse().ok()?;
    Some(GIGATRANSFERS_BY_GENERATION.iter().position(|&known| known == gigatransfers)? as u32 + 1)
}
