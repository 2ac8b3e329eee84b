//! Collects a host's cards from the XML's elements, as they open and close.

use std::rc::Rc;

use super::attributes::{Attributes, parse_cpu_mask, parse_generation, parse_nvlink_count};
use super::gpus::{self, XmlGpu};
use super::nics::XmlNics;
use crate::device::{Gpu, MAX_NICS};
use crate::error::{Error, excerpt};
use crate::graph::{MAX_GPUS, Topology};
use crate::id_list;
use crate::pci::{Address, NvLinks, Place};
use crate::warning::Warning;

const MAX_DEPTH: usize = 32;
const MAX_NVLINK_TARGETS: usize = 256;
/// How many kinds of unknown element get a warning.
const MAX_UNKNOWN_ELEMENTS: usize = 8;

const NVIDIA_VENDOR: &str = "0x10de";
const AMD_VENDOR: &str = "0x1002";
const NETWORK_CLASS_PREFIX: &str = "0x02";
const DISPLAY_CLASS_PREFIX: &str = "0x03";
/// AMD's Instinct cards have this class up to the MI200, and that of an accelerator since.
const OTHER_DISPLAY_CLASS_PREFIX: &str = "0x0380";
const ACCELERATOR_CLASS_PREFIX: &str = "0x12";
const PCI_BRIDGE_CLASS_PREFIX: &str = "0x0604";
const NVSWITCH_CLASS: &str = "0x068000";
/// NVLinks to a POWER9 CPU join no two GPUs.
const POWER9_CLASS: &str = "0x068001";

/// Identifies a CPU or a switch: the number of its element in the file.
pub(super) type ElementId = usize;

/// Whether an element is one that RCCL, AMD's fork of NCCL, writes for its GPUs. A plain display
/// card of AMD's is not, since it may stand beside NVIDIA's GPUs.
pub(super) fn is_of_amd_gpu(element: &str, attributes: &Attributes) -> bool {
    match element {
        "xgmi" => true,
        "gpu" => attributes.get("gcn").is_some(),
        "pci" => {
            let class = attributes.get("class").unwrap_or_default();
            match attributes.get("vendor") {
                Some(vendor) => vendor == AMD_VENDOR && class.starts_with(ACCELERATOR_CLASS_PREFIX),
                None => class.starts_with(OTHER_DISPLAY_CLASS_PREFIX),
            }
        }
        _ => false,
    }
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
    /// The enclosing network card, as a position among the NICs.
    nic: Option<usize>,
}

#[derive(Default)]
pub(super) struct NodeBuilder {
    /// One for each open element. An element that changes nothing shares its parent's.
    scopes: Vec<Rc<Scope>>,
    /// The element that was opened last.
    element: ElementId,
    gpus: Vec<XmlGpu>,
    nics: XmlNics,
    has_amd_display: bool,
    /// The names of elements that this reader does not know, where they could stand for a link.
    unknown_elements: Vec<String>,
}

impl NodeBuilder {
    pub fn open(&mut self, element: &str, attributes: &Attributes) -> Result<(), String> {
        let mut scope = self.scopes.last().cloned().unwrap_or_default();
        self.element += 1;
        match element {
            "cpu" => scope = Rc::new(self.open_cpu(attributes)?),
            "pci" => scope = self.open_pci(attributes, scope)?,
            "gpu" => self.open_gpu(attributes, &scope)?,
            "nvlink" => self.open_nvlink(attributes, &scope)?,
            "c2c" => self.open_c2c(&scope)?,
            "net" => self.open_net(attributes, &scope),
            _ if scope.gpu.is_some() || attributes.get("target").is_some() => {
                self.open_unknown(element);
            }
            _ => {}
        }
        self.scopes.push(scope);
        if self.scopes.len() > MAX_DEPTH {
            return Err(format!("elements are nested over {MAX_DEPTH} deep"));
        }
        if self.gpus.len() > MAX_GPUS || self.nics.count() > MAX_NICS {
            return Err(format!("a node may have at most {MAX_GPUS} GPUs and {MAX_NICS} NICs"));
        }
        Ok(())
    }

    pub fn close(&mut self) {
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
        let vendor = attributes.get("vendor");
        let is_nvidia = vendor.is_none_or(|vendor| vendor.eq_ignore_ascii_case(NVIDIA_VENDOR));
        let is_display = class.starts_with(DISPLAY_CLASS_PREFIX);
        self.has_amd_display |= is_display && vendor == Some(AMD_VENDOR);
        let width = attributes.parse("link_width", "a number", |width| width.parse().ok())?;
        let width = width.filter(|&width| width > 0);
        let narrowest = width.into_iter().chain(outer.pcie_width).min();

        let mut scope = Scope { place: outer.place.clone(), ..Scope::default() };
        if is_display && is_nvidia {
            let gpu = Gpu {
                cpu_affinity: outer.cpu_affinity.clone(),
                numa: outer.numa.clone(),
                pcie_generation: attributes.get("link_speed").and_then(parse_generation),
                pcie_width: narrowest,
                pcie_max_width: if width == narrowest { None } else { width },
                ..Gpu::default()
            };
            scope.gpu = Some(self.gpus.len());
            self.add_gpu(gpu, width, attributes, &outer.place)?;
        } else if class.starts_with(NETWORK_CLASS_PREFIX) {
            scope.nic = Some(self.nics.add_card(&outer.place));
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
        own_pcie_width: Option<u32>,
        attributes: &Attributes,
        place: &Place<ElementId>,
    ) -> Result<(), String> {
        let address = attributes.parse("busid", "a PCI address", Address::parse)?;
        let address = address.ok_or("a GPU has no `busid`")?;
        if self.gpus.iter().any(|other| other.address == address) {
            return Err(format!("two GPUs have the address {address}; pass one node's file"));
        }
        gpu.pci_address = Some(address.to_string());
        let parse_id = |id: &str| u16::from_str_radix(id.trim_start_matches("0x"), 16).ok();
        self.gpus.push(XmlGpu {
            gpu,
            address,
            place: place.clone(),
            device_id: attributes.get("device").and_then(parse_id),
            own_pcie_width,
            nvlinks: NvLinks::default(),
            has_nvlink_without_target: false,
            was_used: false,
            dev: None,
        });
        Ok(())
    }

    fn open_gpu(&mut self, attributes: &Attributes, scope: &Scope) -> Result<(), String> {
        let problem = "a `gpu` stands outside any NVIDIA card's `pci`; \
                       only NVIDIA's GPUs are supported";
        let position = scope.gpu.ok_or(problem)?;
        let card = &mut self.gpus[position];
        card.was_used = true;
        card.dev = attributes.parse("dev", "a number", |dev| dev.parse().ok())?;
        Ok(())
    }

    fn open_nvlink(&mut self, attributes: &Attributes, scope: &Scope) -> Result<(), String> {
        let position = scope.gpu.ok_or("an `nvlink` stands outside any GPU")?;
        let count = attributes.parse("count", "a count of NVLinks", parse_nvlink_count)?;
        let count = count.ok_or("an `nvlink` has no `count`")?;
        let card = &mut self.gpus[position];
        let links = &mut card.nvlinks;
        match attributes.get("tclass") {
            Some(NVSWITCH_CLASS) => links.to_switch = links.to_switch.saturating_add(count),
            Some(POWER9_CLASS) => {}
            _ => match attributes.parse("target", "a PCI address", Address::parse)? {
                Some(target) => links.direct.push((target, count)),
                None => card.has_nvlink_without_target = true,
            },
        }
        if links.direct.len() > MAX_NVLINK_TARGETS {
            return Err(format!("a GPU has over {MAX_NVLINK_TARGETS} `nvlink` elements"));
        }
        Ok(())
    }

    /// NVLink-C2C carries a Grace GPU's traffic to its CPU, so a narrow PCIe uplink is by design.
    fn open_c2c(&mut self, scope: &Scope) -> Result<(), String> {
        let position = scope.gpu.ok_or("a `c2c` stands outside any GPU")?;
        let card = &mut self.gpus[position];
        card.gpu.pcie_width = card.own_pcie_width;
        card.gpu.pcie_max_width = None;
        Ok(())
    }

    fn open_net(&mut self, attributes: &Attributes, scope: &Scope) {
        let Some(names) = attributes.get("name") else {
            self.nics.add_interface(None, scope.nic, &scope.place);
            return;
        };
        // NCCL fuses ports into one NIC, as in `mlx5_0+mlx5_1`.
        for name in names.split('+').take(MAX_NICS + 1) {
            self.nics.add_interface(Some(name), scope.nic, &scope.place);
        }
    }

    fn open_unknown(&mut self, element: &str) {
        let name = excerpt(element);
        let known = &mut self.unknown_elements;
        if known.len() < MAX_UNKNOWN_ELEMENTS && !known.contains(&name) {
            known.push(name);
        }
    }

    pub fn into_topology(self, warnings: &mut Vec<Warning>) -> Result<Topology, Error> {
        let mut cards = self.gpus;
        if cards.is_empty() && self.has_amd_display {
            return Err(Error::AmdGpus);
        }
        cards.sort_by_key(|card| card.address);
        gpus::name_mixed_models(&mut cards);
        warnings.extend(gpus::warnings(&cards));
        for element in self.unknown_elements {
            warnings.push(Warning::new(format!(
                "the element `{element}` is not read, so any links that it describes are missing"
            )));
        }

        let nics = self.nics.into_nics(&cards, warnings);
        let gpus = cards.iter().map(|card| card.gpu.clone()).collect();
        Topology::from_matrix(gpus, nics, |a, b| gpus::link(&cards[a], &cards[b]).into(), warnings)
    }
}
