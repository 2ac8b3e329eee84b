//! A picture that needs no Graphviz: the PCIe tree above one row of devices, the NVLinks below it.
//!
//! Each shape has the class of its kind, and `gpu-N` for each GPU that it is or joins, so that a
//! web page can colour it anew.

mod canvas;

use std::collections::BTreeSet;

use super::diagram::{Diagram, DirectLink, Part, Role, Spoke, stroke_width};
use crate::graph::Topology;
use canvas::{BoxStyle, Canvas, MARGIN, Point, Stroke};

const MIN_PAGE_WIDTH: f64 = 620.0;
const SOCKET_TOP: f64 = 76.0;
const SOCKET_GAP: f64 = 28.0;
const MIN_SOCKET_WIDTH: f64 = 160.0;
const ROW_HEIGHT: f64 = 84.0;
const BOX_HEIGHT: f64 = 48.0;
const DEVICE_WIDTH: f64 = 80.0;
/// The width of a device with the gaps beside it.
const DEVICE_SLOT_WIDTH: f64 = 96.0;
const MAX_ARC_DEPTH: f64 = 260.0;
const SPOKE_LENGTH: f64 = 52.0;

const PCIE_COLOUR: &str = "#94a3b8";
const NVLINK_COLOUR: &str = "#15803d";
const FADED_NVLINK_COLOUR: &str = "#a7d3b6";
const CHOSEN_COLOUR: &str = "#d97706";

const PCIE_STROKE: Stroke = Stroke::solid(PCIE_COLOUR, 2.0);
const BETWEEN_SOCKETS_STROKE: Stroke = Stroke { is_dashed: true, ..PCIE_STROKE };

const SOCKET_BOX: BoxStyle = BoxStyle {
    width: MIN_SOCKET_WIDTH - 8.0,
    height: BOX_HEIGHT,
    fill: "#e2e8f0",
    border: "#475569",
};
const SWITCH_BOX: BoxStyle =
    BoxStyle { width: 112.0, height: 30.0, fill: "#f8fafc", border: PCIE_COLOUR };
const GPU_BOX: BoxStyle =
    BoxStyle { width: DEVICE_WIDTH, height: BOX_HEIGHT, fill: "#dcfce7", border: NVLINK_COLOUR };
const CHOSEN_GPU_BOX: BoxStyle = BoxStyle { fill: "#fcd34d", border: CHOSEN_COLOUR, ..GPU_BOX };
const NIC_BOX: BoxStyle = BoxStyle { fill: "#dbeafe", border: "#2563eb", ..GPU_BOX };

impl Topology {
    /// A picture of the node, with the GPUs of `chosen` and the NVLinks among them highlighted.
    pub fn to_svg(&self, chosen: &[usize]) -> String {
        let diagram = Diagram::new(self);
        let sockets = &diagram.sockets;
        let content_width =
            sockets.iter().map(|socket| width(socket) + SOCKET_GAP).sum::<f64>() - SOCKET_GAP;
        let page_width = (content_width + 2.0 * MARGIN).max(MIN_PAGE_WIDTH);
        let rows = sockets.iter().map(rows_above_devices).max().unwrap_or(1);
        let mut picture = Picture {
            canvas: Canvas::default(),
            chosen,
            device_top: SOCKET_TOP + ROW_HEIGHT * rows as f64,
            gpu_centres: vec![0.0; self.gpu_count()],
        };

        picture.draw_sockets(sockets, (page_width - content_width) / 2.0);
        let mut bottom = picture.draw_direct_links(&diagram.direct_links);
        for spokes in &diagram.nvswitches {
            let nvswitch_bottom = picture.draw_nvswitch(spokes);
            bottom = bottom.max(nvswitch_bottom);
        }
        let legend_y = bottom + 40.0;
        let legend_right = picture.draw_legend(&diagram, legend_y);
        picture.canvas.into_page(&diagram.title, page_width.max(legend_right), legend_y + MARGIN)
    }
}

/// The width that a part takes with all below it.
fn width(part: &Part) -> f64 {
    let least = if part.role == Role::Socket { MIN_SOCKET_WIDTH } else { DEVICE_SLOT_WIDTH };
    children_width(part).max(least)
}

fn children_width(part: &Part) -> f64 {
    part.children.iter().map(width).sum()
}

/// The rows that a part and the switches below it take.
fn rows_above_devices(part: &Part) -> usize {
    part.children.iter().map(rows_above_devices).max().map_or(0, |below| below + 1)
}

struct Picture<'a> {
    canvas: Canvas,
    chosen: &'a [usize],
    device_top: f64,
    /// The x of each GPU, once the PCIe tree is drawn.
    gpu_centres: Vec<f64>,
}

struct LegendEntry {
    label: String,
    class: &'static str,
    stroke: Stroke,
}

impl Picture<'_> {
    fn draw_sockets(&mut self, sockets: &[Part], mut left: f64) {
        let mut centres = Vec::new();
        for socket in sockets {
            let top_centre = self.draw_part(socket, left, SOCKET_TOP);
            centres.push(top_centre.x);
            left += width(socket) + SOCKET_GAP;
        }
        if let [first, .., last] = centres[..] {
            let line = format!("M{first} {}H{last}", SOCKET_TOP + BOX_HEIGHT / 2.0);
            self.canvas.path("pcie", &line, BETWEEN_SOCKETS_STROKE);
        }
    }

    /// Draws a part and all below it, and returns the middle of its top edge.
    fn draw_part(&mut self, part: &Part, left: f64, row_top: f64) -> Point {
        let mut detail = part.detail.as_str();
        let style = match part.role {
            Role::Socket => SOCKET_BOX,
            Role::Switch => SWITCH_BOX,
            Role::Nic => NIC_BOX,
            Role::Gpu(index) if self.chosen.contains(&index) => {
                detail = "chosen";
                CHOSEN_GPU_BOX
            }
            Role::Gpu(_) => GPU_BOX,
        };
        let top = match part.role {
            Role::Socket | Role::Switch => row_top + (BOX_HEIGHT - style.height) / 2.0,
            Role::Gpu(_) | Role::Nic => self.device_top,
        };
        let centre = left + width(part) / 2.0;
        if let Role::Gpu(index) = part.role {
            self.gpu_centres[index] = centre;
        }
        let top_centre = Point { x: centre, y: top };
        self.canvas.labelled_box(&class(part.role), top_centre, style, &part.title, detail);

        let bottom = top + style.height;
        let next_row_top = row_top + ROW_HEIGHT;
        let bend_y = next_row_top - 18.0;
        let mut child_left = centre - children_width(part) / 2.0;
        for child in &part.children {
            let Point { x, y } = self.draw_part(child, child_left, next_row_top);
            let line = format!("M{centre} {bottom}V{bend_y}H{x}V{y}");
            self.canvas.path("pcie", &line, PCIE_STROKE);
            child_left += width(child);
        }
        top_centre
    }

    /// Draws each pair's NVLinks as an arc under the devices, and returns the lowest y.
    fn draw_direct_links(&mut self, links: &[DirectLink]) -> f64 {
        // In a mesh, labels would only add to the tangle; there the widths and the legend tell.
        let has_labels = links.len() <= self.gpu_centres.len();
        let mut chosen_last = links.to_vec();
        chosen_last.sort_by_key(|link| link.is_within(self.chosen));

        let y = self.device_top + BOX_HEIGHT;
        let mut bottom = y;
        for link in chosen_last {
            let DirectLink { a, b, nvlinks } = link;
            let a_end = self.arc_end(links, a, b);
            let b_end = self.arc_end(links, b, a);
            let left = a_end.min(b_end);
            let diameter = (a_end - b_end).abs();
            let radius = diameter / 2.0;
            let depth = MAX_ARC_DEPTH * (0.8 * radius / MAX_ARC_DEPTH).tanh();
            let arc = format!("M{left:.1} {y}a{radius:.1} {depth:.1} 0 0 0 {diameter:.1} 0");

            let stroke = self.nvlink_stroke(nvlinks, link.is_within(self.chosen));
            self.canvas.path("halo", &arc, Stroke::solid("#fff", stroke.width + 3.0));
            self.canvas.path(&format!("nvlink gpu-{a} gpu-{b}"), &arc, stroke);
            if has_labels {
                let position = Point { x: left + radius, y: y + depth + 18.0 };
                let attributes = "text-anchor=\"middle\" font-size=\"11\"";
                self.canvas.text(position, attributes, &format!("×{nvlinks}"));
            }
            bottom = bottom.max(y + depth + 8.0);
        }
        bottom
    }

    /// The x at which the arc to `peer` meets `gpu`. Each arc gets its own spot under a GPU, the
    /// shorter ones outermost so that they nest.
    fn arc_end(&self, links: &[DirectLink], gpu: usize, peer: usize) -> f64 {
        let centres = &self.gpu_centres;
        // The peers on the left come first, and on each side the order is from right to left.
        let order = |other: usize| (centres[other] > centres[gpu], -centres[other]);
        let peers: Vec<usize> = links.iter().filter_map(|link| link.peer_of(gpu)).collect();
        let earlier_peers = peers.iter().filter(|&&other| order(other) < order(peer)).count();
        let share_of_width = (earlier_peers + 1) as f64 / (peers.len() + 1) as f64;
        centres[gpu] + DEVICE_WIDTH * (share_of_width - 0.5)
    }

    /// Draws a bar under its GPUs with a spoke to each, and returns the lowest y.
    fn draw_nvswitch(&mut self, spokes: &[Spoke]) -> f64 {
        let y = self.device_top + BOX_HEIGHT;
        let mut left = f64::MAX;
        let mut right = 0f64;
        for &Spoke { gpu, nvlinks } in spokes {
            let x = self.gpu_centres[gpu];
            left = left.min(x);
            right = right.max(x);
            let line = format!("M{x} {y}v{SPOKE_LENGTH}");
            let stroke = self.nvlink_stroke(nvlinks, self.chosen.contains(&gpu));
            self.canvas.path(&format!("nvlink gpu-{gpu}"), &line, stroke);
            let label_position = Point { x: x + 9.0, y: y + SPOKE_LENGTH / 2.0 + 4.0 };
            self.canvas.text(label_position, "font-size=\"11\"", &format!("×{nvlinks}"));
        }
        let top_centre = Point { x: (left + right) / 2.0, y: y + SPOKE_LENGTH };
        let width = right - left + DEVICE_WIDTH;
        let style = BoxStyle { width, height: 36.0, fill: "#bbf7d0", border: NVLINK_COLOUR };
        self.canvas.labelled_box("nvswitch", top_centre, style, "NVSwitch", "");
        top_centre.y + style.height
    }

    /// Draws the legend in one row, and returns the x at which it ends.
    fn draw_legend(&mut self, diagram: &Diagram, y: f64) -> f64 {
        let mut x = MARGIN;
        for entry in self.legend_entries(diagram) {
            self.canvas.path(entry.class, &format!("M{x} {}h28", y - 4.0), entry.stroke);
            self.canvas.text(Point { x: x + 35.0, y }, "font-size=\"13\"", &entry.label);
            x += 56.0 + 7.0 * entry.label.chars().count() as f64;
        }
        x
    }

    fn legend_entries(&self, diagram: &Diagram) -> Vec<LegendEntry> {
        let mut entries =
            vec![LegendEntry { label: "PCIe".into(), class: "pcie", stroke: PCIE_STROKE }];
        if diagram.sockets.len() > 1 {
            let label = "between CPUs".into();
            entries.push(LegendEntry { label, class: "pcie", stroke: BETWEEN_SOCKETS_STROKE });
        }

        let mut nvlink_counts = BTreeSet::new();
        nvlink_counts.extend(diagram.direct_links.iter().map(|link| link.nvlinks));
        nvlink_counts.extend(diagram.nvswitches.iter().flatten().map(|spoke| spoke.nvlinks));
        for &count in &nvlink_counts {
            let stroke = self.nvlink_stroke(count, false);
            entries.push(LegendEntry {
                label: format!("NVLink ×{count}"),
                class: "nvlink",
                stroke,
            });
        }
        if !self.chosen.is_empty() && !nvlink_counts.is_empty() {
            let stroke = Stroke::solid(CHOSEN_COLOUR, 4.0);
            entries.push(LegendEntry {
                label: "in the chosen set".into(),
                class: "nvlink",
                stroke,
            });
        }
        entries
    }

    fn nvlink_stroke(&self, nvlinks: u8, is_chosen: bool) -> Stroke {
        let colour = if is_chosen {
            CHOSEN_COLOUR
        } else if self.chosen.is_empty() {
            NVLINK_COLOUR
        } else {
            FADED_NVLINK_COLOUR
        };
        Stroke::solid(colour, stroke_width(nvlinks))
    }
}

fn class(role: Role) -> String {
    match role {
        Role::Socket => "socket".into(),
        Role::Switch => "switch".into(),
        Role::Nic => "nic".into(),
        Role::Gpu(index) => format!("gpu gpu-{index}"),
    }
}
