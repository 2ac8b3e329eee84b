//! The parts that a picture shows, inferred from the links: sockets, switches and NVSwitches.
//!
//! A matrix names paths and not parts, and an NVLink hides the PCIe path of its pair, so a picture
//! has only the switches that some path reveals.

use petgraph::unionfind::UnionFind;

use crate::device::Nic;
use crate::graph::{Link, Topology};
use crate::link::LinkType;

/// No GPU up to Blackwell has more NVLinks, so one that seems to must reach its peers by a switch.
const MAX_DIRECT_NVLINKS: usize = 18;

/// The worst path between the devices under a PCIe switch, for each level of switches from the top.
const SWITCH_LEVELS: [LinkType; 2] = [LinkType::MultiSwitch, LinkType::SingleSwitch];

pub(super) struct Diagram {
    pub title: String,
    /// The roots of the PCIe tree.
    pub sockets: Vec<Part>,
    /// For each NVSwitch fabric, the links of its GPUs.
    pub nvswitches: Vec<Vec<Spoke>>,
    pub direct_links: Vec<DirectLink>,
}

/// A box of the PCIe tree.
pub(super) struct Part {
    pub role: Role,
    pub title: String,
    pub detail: String,
    pub children: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Socket,
    Switch,
    Gpu(usize),
    Nic,
}

/// The NVLinks from a GPU to an NVSwitch.
#[derive(Clone, Copy)]
pub(super) struct Spoke {
    pub gpu: usize,
    pub nvlinks: u8,
}

/// The NVLinks between two GPUs that no NVSwitch joins.
#[derive(Clone, Copy)]
pub(super) struct DirectLink {
    pub a: usize,
    pub b: usize,
    pub nvlinks: u8,
}

impl DirectLink {
    pub fn is_within(&self, gpus: &[usize]) -> bool {
        gpus.contains(&self.a) && gpus.contains(&self.b)
    }

    /// The GPU at the other end, if `gpu` is at one.
    pub fn peer_of(&self, gpu: usize) -> Option<usize> {
        if gpu == self.a {
            Some(self.b)
        } else if gpu == self.b {
            Some(self.a)
        } else {
            None
        }
    }
}

/// A leaf of the PCIe tree.
#[derive(Clone, Copy)]
enum Device<'a> {
    Gpu(usize),
    /// NICs that all GPUs see alike, which are drawn as one.
    Nics {
        first: &'a Nic,
        count: usize,
    },
}

impl Diagram {
    pub fn new(node: &Topology) -> Self {
        let sockets = devices_by_socket(node);
        let mut diagram = Self {
            title: title(node),
            sockets: sockets.iter().map(|devices| socket_part(node, devices)).collect(),
            nvswitches: Vec::new(),
            direct_links: Vec::new(),
        };
        for gpus in components(node.gpu_count(), |a, b| nvlinks(node, a, b) > 0) {
            match nvswitch_spokes(node, &gpus) {
                Some(spokes) => diagram.nvswitches.push(spokes),
                None => diagram.direct_links.extend(direct_links(node, &gpus)),
            }
        }
        diagram
    }
}

fn title(node: &Topology) -> String {
    let count = node.gpu_count();
    let mut title = match common_model(node) {
        Some(model) => format!("{count} × {model}"),
        None if count == 1 => "1 GPU".to_owned(),
        None => format!("{count} GPUs"),
    };
    if node.is_simulated() {
        title += " (simulated)";
    }
    title
}

fn common_model(node: &Topology) -> Option<&str> {
    let model = node.gpu(0)?.model.as_deref()?;
    node.gpus().all(|gpu| gpu.model.as_deref() == Some(model)).then_some(model)
}

/// The devices of each socket. A NIC joins the socket of its nearest GPU; those that are across
/// sockets from every GPU share a socket without GPUs.
fn devices_by_socket(node: &Topology) -> Vec<Vec<Device<'_>>> {
    let gpus_by_socket = gpus_by_socket(node);
    let mut sockets: Vec<Vec<Device>> = Vec::new();
    for gpus in &gpus_by_socket {
        sockets.push(gpus.iter().copied().map(Device::Gpu).collect());
    }
    let mut far_nics = Vec::new();
    let nics = node.nics();
    for (index, nic) in nics.iter().enumerate() {
        let is_alike = |other: &&Nic| other.links == nic.links;
        let is_drawn_already = nics[..index].iter().any(|earlier| is_alike(&earlier));
        if nic.links.is_empty() || is_drawn_already {
            continue;
        }
        let device = Device::Nics { first: nic, count: nics.iter().filter(is_alike).count() };
        match nearest_socket(nic, &gpus_by_socket) {
            Some(socket) => sockets[socket].push(device),
            None => far_nics.push(device),
        }
    }
    if !far_nics.is_empty() {
        sockets.push(far_nics);
    }
    sockets
}

/// GPUs share a socket if their affinities agree and no link between them is `SYS`.
fn gpus_by_socket(node: &Topology) -> Vec<Vec<usize>> {
    let affinity = |index| node.gpu(index).map(|gpu| (&gpu.numa, &gpu.cpu_affinity));
    let crosses_sockets = |a, b| link_type(node, a, b) == Some(LinkType::CrossSocket);
    let mut sockets: Vec<Vec<usize>> = Vec::new();
    for gpu in 0..node.gpu_count() {
        let own_socket = sockets.iter_mut().find(|members| {
            affinity(members[0]) == affinity(gpu)
                && !members.iter().any(|&member| crosses_sockets(gpu, member))
        });
        match own_socket {
            Some(members) => members.push(gpu),
            None => sockets.push(vec![gpu]),
        }
    }
    sockets
}

fn nearest_socket(nic: &Nic, gpus_by_socket: &[Vec<usize>]) -> Option<usize> {
    let mut nearest = None;
    let mut best_path = LinkType::CrossSocket;
    for (socket, gpus) in gpus_by_socket.iter().enumerate() {
        for &gpu in gpus {
            if nic.links[gpu] < best_path {
                best_path = nic.links[gpu];
                nearest = Some(socket);
            }
        }
    }
    nearest
}

fn socket_part(node: &Topology, devices: &[Device]) -> Part {
    let mut title = String::from("CPU");
    let mut detail = String::new();
    // A socket's GPUs come before its NICs, and all have the same affinities.
    if let Some(&Device::Gpu(index)) = devices.first()
        && let Some(gpu) = node.gpu(index)
    {
        if let Some(numa) = &gpu.numa {
            title = format!("CPU, NUMA {numa}");
        }
        if let Some(cpus) = &gpu.cpu_affinity {
            detail = format!("CPUs {cpus}");
        }
    }
    Part { role: Role::Socket, title, detail, children: pcie_tree(node, devices, &SWITCH_LEVELS) }
}

/// Puts the devices that the first of `levels`, or a better PCIe path, joins under one switch, and
/// goes on below each switch with the other levels.
fn pcie_tree(node: &Topology, devices: &[Device], levels: &[LinkType]) -> Vec<Part> {
    let Some((&worst_path, lower_levels)) = levels.split_first() else {
        return devices.iter().map(|&device| device_part(node, device)).collect();
    };
    let share_switch = |a: usize, b: usize| {
        let path = path_between(node, devices[a], devices[b]);
        path.is_some_and(|path| (LinkType::SingleSwitch..=worst_path).contains(&path))
    };
    let mut parts = Vec::new();
    for positions in components(devices.len(), share_switch) {
        let members: Vec<Device> = positions.iter().map(|&position| devices[position]).collect();
        let children = pcie_tree(node, &members, lower_levels);
        if children.len() == 1 {
            parts.extend(children);
        } else {
            let title = "PCIe switch".into();
            parts.push(Part { role: Role::Switch, title, detail: String::new(), children });
        }
    }
    parts
}

/// The path from a GPU to a later device. The paths between NICs are not known.
fn path_between(node: &Topology, earlier: Device, later: Device) -> Option<LinkType> {
    let Device::Gpu(gpu) = earlier else { return None };
    match later {
        Device::Gpu(other) => link_type(node, gpu, other),
        Device::Nics { first, .. } => Some(first.links[gpu]),
    }
}

fn device_part(node: &Topology, device: Device) -> Part {
    let children = Vec::new();
    match device {
        Device::Gpu(index) => {
            let is_withheld = node.gpu(index).is_some_and(|gpu| gpu.withheld.is_some());
            let detail = if is_withheld { "withheld".into() } else { String::new() };
            Part { role: Role::Gpu(index), title: format!("GPU{index}"), detail, children }
        }
        Device::Nics { first, count } => {
            let detail = match count {
                1 => first.device.clone().unwrap_or_default(),
                _ => format!("+{} more", count - 1),
            };
            Part { role: Role::Nic, title: first.name.clone(), detail, children }
        }
    }
}

fn link_type(node: &Topology, a: usize, b: usize) -> Option<LinkType> {
    node.link(a, b).map(Link::kind)
}

fn nvlinks(node: &Topology, a: usize, b: usize) -> u8 {
    link_type(node, a, b).map_or(0, LinkType::nvlinks)
}

/// The spokes of an NVSwitch, if only a switch explains the NVLinks among these connected GPUs.
fn nvswitch_spokes(node: &Topology, gpus: &[usize]) -> Option<Vec<Spoke>> {
    let mut spokes = Vec::new();
    for &gpu in gpus {
        let widest = gpus.iter().map(|&other| nvlinks(node, gpu, other)).max()?;
        spokes.push(Spoke { gpu, nvlinks: widest });
    }
    let peers = gpus.len() - 1;
    let could_be_direct =
        spokes.iter().all(|spoke| usize::from(spoke.nvlinks) * peers <= MAX_DIRECT_NVLINKS);
    if peers < 2 || could_be_direct {
        return None;
    }
    // Through a switch, each pair has as many NVLinks as the narrower of its spokes.
    for (index, a) in spokes.iter().enumerate() {
        for b in &spokes[index + 1..] {
            if nvlinks(node, a.gpu, b.gpu) != a.nvlinks.min(b.nvlinks) {
                return None;
            }
        }
    }
    Some(spokes)
}

fn direct_links(node: &Topology, gpus: &[usize]) -> Vec<DirectLink> {
    let mut links = Vec::new();
    for (index, &a) in gpus.iter().enumerate() {
        for &b in &gpus[index + 1..] {
            let nvlinks = nvlinks(node, a, b);
            if nvlinks > 0 {
                links.push(DirectLink { a, b, nvlinks });
            }
        }
    }
    links
}

/// The connected components of `0..count`, in order. `joined` is asked with the lower number first.
fn components(count: usize, joined: impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
    let mut sets = UnionFind::new(count);
    for b in 0..count {
        for a in 0..b {
            if joined(a, b) {
                sets.union(a, b);
            }
        }
    }
    let mut components: Vec<Vec<usize>> = Vec::new();
    for member in 0..count {
        match components.iter_mut().find(|component| sets.equiv(component[0], member)) {
            Some(component) => component.push(member),
            None => components.push(vec![member]),
        }
    }
    components
}

/// How thick to draw a link, in pixels.
pub(super) fn stroke_width(nvlinks: u8) -> f64 {
    2.0 + 1.8 * f64::from(nvlinks).log2()
}
