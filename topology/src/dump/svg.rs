//! A picture that needs no Graphviz: the PCIe tree above one row of devices, the NVLinks below it.
//!
//! Each shape has the class of its kind, and `gpu-N` for each GPU that it is or joins, so that a page
//! can paint it anew.

use std::collections::BTreeSet;

use quick_xml::escape::escape;

use super::outline::{Outline, Part, Role, stroke_width};
use crate::graph::Topology;

const MARGIN: f64 = 32.0;
const MIN_WIDTH: f64 = 620.0;
const SLOT: f64 = 96.0;
const SOCKET_GAP: f64 = 28.0;
const MIN_SOCKET_WIDTH: f64 = 160.0;
const TOP: f64 = 76.0;
const ROW: f64 = 84.0;
const DEVICE_WIDTH: f64 = 80.0;
const BOX_HEIGHT: f64 = 48.0;
const SWITCH_HEIGHT: f64 = 30.0;
const MAX_ARC_DEPTH: f64 = 260.0;

const INK: &str = "#0f172a";
const PCIE: &str = "#94a3b8";
const NVLINK: &str = "#15803d";
const FADED_NVLINK: &str = "#a7d3b6";
const LIT: &str = "#d97706";

impl Topology {
    /// A picture of the node, with the GPUs of `chosen` and the NVLinks among them lit.
    pub fn to_svg(&self, chosen: &[usize]) -> String {
        let outline = Outline::of(self);
        let content_width =
            outline.sockets.iter().map(|socket| width(socket) + SOCKET_GAP).sum::<f64>()
                - SOCKET_GAP;
        let page_width = (content_width + 2.0 * MARGIN).max(MIN_WIDTH);
        let device_top = TOP + ROW * outline.sockets.iter().map(height).max().unwrap_or(1) as f64;
        let mut canvas = Canvas {
            chosen,
            device_top,
            gpu_centres: vec![0.0; self.gpu_count()],
            below: String::new(),
            above: String::new(),
        };

        let mut left = (page_width - content_width) / 2.0;
        let mut centres = Vec::new();
        for socket in &outline.sockets {
            centres.push(canvas.part(socket, left, TOP).0);
            left += width(socket) + SOCKET_GAP;
        }
        if let [first, .., last] = centres[..] {
            let line = format!("M{first} {}H{last}", TOP + BOX_HEIGHT / 2.0);
            canvas.path("pcie", &line, PCIE, 2.0, true);
        }
        let mut bottom = canvas.arcs(&outline.nvlinks);
        for spokes in &outline.nvswitches {
            bottom = bottom.max(canvas.nvswitch(spokes));
        }
        let legend_y = bottom + 40.0;
        let legend_right = canvas.legend(&outline, legend_y);

        let (page_width, page_height) = (page_width.max(legend_right), legend_y + MARGIN);
        let title = escape(outline.title.as_str());
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{page_width}\" height=\"{page_height:.0}\" \
             viewBox=\"0 0 {page_width} {page_height:.0}\" font-family=\"Helvetica, Arial, sans-serif\" fill=\"{INK}\" role=\"img\">\n\
             <title>{title}</title>\n<rect class=\"paper\" width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
             <text class=\"heading\" x=\"{MARGIN}\" y=\"44\" font-size=\"22\" font-weight=\"bold\">{title}</text>\n{}{}</svg>\n",
            canvas.below, canvas.above
        )
    }
}

fn width(part: &Part) -> f64 {
    let least = if part.role == Role::Socket { MIN_SOCKET_WIDTH } else { SLOT };
    part.children.iter().map(width).sum::<f64>().max(least)
}

/// The rows that a part and its switches take above the devices.
fn height(part: &Part) -> usize {
    part.children.iter().map(height).max().map_or(0, |below| below + 1)
}

struct Canvas<'a> {
    chosen: &'a [usize],
    device_top: f64,
    gpu_centres: Vec<f64>,
    /// Lines go under boxes and text.
    below: String,
    above: String,
}

impl Canvas<'_> {
    /// Draws a part and all under it, and returns the middle of its top edge.
    fn part(&mut self, part: &Part, left: f64, top: f64) -> (f64, f64) {
        let centre = left + width(part) / 2.0;
        let (top, size, fill, stroke) = match part.role {
            Role::Socket => (top, (MIN_SOCKET_WIDTH - 8.0, BOX_HEIGHT), "#e2e8f0", "#475569"),
            Role::Switch => {
                (top + (BOX_HEIGHT - SWITCH_HEIGHT) / 2.0, (112.0, SWITCH_HEIGHT), "#f8fafc", PCIE)
            }
            Role::Nic => (self.device_top, (DEVICE_WIDTH, BOX_HEIGHT), "#dbeafe", "#2563eb"),
            Role::Gpu(index) => {
                self.gpu_centres[index] = centre;
                let (fill, stroke) = if self.chosen.contains(&index) {
                    ("#fcd34d", LIT)
                } else {
                    ("#dcfce7", NVLINK)
                };
                (self.device_top, (DEVICE_WIDTH, BOX_HEIGHT), fill, stroke)
            }
        };
        let is_chosen = matches!(part.role, Role::Gpu(index) if self.chosen.contains(&index));
        let class = match part.role {
            Role::Socket => "socket".into(),
            Role::Switch => "switch".into(),
            Role::Nic => "nic".into(),
            Role::Gpu(index) => format!("gpu gpu-{index}"),
        };
        self.labelled_box(
            &class,
            (centre, top),
            size,
            (fill, stroke),
            &part.title,
            if is_chosen { "chosen" } else { &part.detail },
        );

        let next_row = top - (BOX_HEIGHT - size.1) / 2.0 + ROW;
        let mut left = centre - part.children.iter().map(width).sum::<f64>() / 2.0;
        for child in &part.children {
            let (x, y) = self.part(child, left, next_row);
            self.path(
                "pcie",
                &format!("M{centre} {}V{}H{x}V{y}", top + size.1, next_row - 18.0),
                PCIE,
                2.0,
                false,
            );
            left += width(child);
        }
        (centre, top)
    }

    /// Draws each pair's NVLinks as an arc under the devices, and returns the lowest point.
    fn arcs(&mut self, links: &[(usize, usize, u8)]) -> f64 {
        let (y, centres) = (self.device_top + BOX_HEIGHT, self.gpu_centres.clone());
        // Each arc gets its own spot under a GPU, the shorter ones outermost so that they nest.
        let port = |gpu: usize, peer: usize| {
            let order = |other: usize| (centres[other] > centres[gpu], -centres[other]);
            let peers: Vec<usize> = links
                .iter()
                .filter(|link| link.0 == gpu || link.1 == gpu)
                .map(|link| link.0 + link.1 - gpu)
                .collect();
            let before = peers.iter().filter(|&&other| order(other) < order(peer)).count();
            centres[gpu] + DEVICE_WIDTH * ((before + 1) as f64 / (peers.len() + 1) as f64 - 0.5)
        };
        let mut ordered = links.to_vec();
        ordered.sort_by_key(|&(a, b, _)| self.chosen.contains(&a) && self.chosen.contains(&b));
        let mut bottom = y;
        for (a, b, count) in ordered {
            let ends = [port(a, b), port(b, a)];
            let (from, radius) = (ends[0].min(ends[1]), (ends[0] - ends[1]).abs() / 2.0);
            let depth = MAX_ARC_DEPTH * (0.8 * radius / MAX_ARC_DEPTH).tanh();
            let arc = format!("M{from:.1} {y}a{radius:.1} {depth:.1} 0 0 0 {:.1} 0", 2.0 * radius);
            self.path("halo", &arc, "#fff", stroke_width(count) + 3.0, false);
            let class = format!("nvlink gpu-{a} gpu-{b}");
            self.path(&class, &arc, self.nvlink_colour(&[a, b]), stroke_width(count), false);
            // In a mesh, labels would only add to the tangle; there the widths and the legend tell.
            if links.len() <= centres.len() {
                self.text(
                    (from + radius, y + depth + 18.0),
                    "text-anchor=\"middle\" font-size=\"11\"",
                    &format!("×{count}"),
                );
            }
            bottom = bottom.max(y + depth + 8.0);
        }
        bottom
    }

    /// Draws a bar under its GPUs with a spoke to each, and returns its lowest point.
    fn nvswitch(&mut self, spokes: &[(usize, u8)]) -> f64 {
        let (y, length) = (self.device_top + BOX_HEIGHT, 52.0);
        let (mut left, mut right) = (f64::MAX, 0f64);
        for &(gpu, count) in spokes {
            let x = self.gpu_centres[gpu];
            (left, right) = (left.min(x), right.max(x));
            self.path(
                &format!("nvlink gpu-{gpu}"),
                &format!("M{x} {y}v{length}"),
                self.nvlink_colour(&[gpu]),
                stroke_width(count),
                false,
            );
            self.text((x + 9.0, y + length / 2.0 + 4.0), "font-size=\"11\"", &format!("×{count}"));
        }
        let size = (right - left + DEVICE_WIDTH, 36.0);
        self.labelled_box(
            "nvswitch",
            ((left + right) / 2.0, y + length),
            size,
            ("#bbf7d0", NVLINK),
            "NVSwitch",
            "",
        );
        y + length + size.1
    }

    /// Returns where the legend ends.
    fn legend(&mut self, outline: &Outline, y: f64) -> f64 {
        let spokes = outline.nvswitches.iter().flatten().map(|spoke| spoke.1);
        let counts: BTreeSet<u8> =
            outline.nvlinks.iter().map(|link| link.2).chain(spokes).collect();
        let mut entries = vec![("PCIe".to_owned(), PCIE, 2.0, false)];
        entries.extend(
            (outline.sockets.len() > 1).then(|| ("between CPUs".to_owned(), PCIE, 2.0, true)),
        );
        entries.extend(counts.iter().map(|&count| {
            (
                format!("NVLink ×{count}"),
                self.nvlink_colour(&[usize::MAX]),
                stroke_width(count),
                false,
            )
        }));
        entries.extend(
            (!self.chosen.is_empty() && !counts.is_empty())
                .then(|| ("in the chosen set".to_owned(), LIT, 4.0, false)),
        );
        let mut x = MARGIN;
        for (label, colour, thickness, dashed) in entries {
            let class = if colour == PCIE { "pcie" } else { "nvlink" };
            self.path(class, &format!("M{x} {}h28", y - 4.0), colour, thickness, dashed);
            self.text((x + 35.0, y), "font-size=\"13\"", &label);
            x += 56.0 + 7.0 * label.chars().count() as f64;
        }
        x
    }

    fn nvlink_colour(&self, ends: &[usize]) -> &'static str {
        match self.chosen {
            [] => NVLINK,
            chosen if ends.iter().all(|gpu| chosen.contains(gpu)) => LIT,
            _ => FADED_NVLINK,
        }
    }

    fn path(&mut self, class: &str, shape: &str, colour: &str, thickness: f64, dashed: bool) {
        let dashes = if dashed { " stroke-dasharray=\"6 5\"" } else { "" };
        self.below += &format!(
            "<path class=\"{class}\" d=\"{shape}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"{thickness:.1}\"{dashes}/>\n"
        );
    }

    fn labelled_box(
        &mut self,
        class: &str,
        (centre, top): (f64, f64),
        (width, height): (f64, f64),
        (fill, stroke): (&str, &str),
        title: &str,
        detail: &str,
    ) {
        let left = centre - width / 2.0;
        self.above += &format!(
            "<rect class=\"{class}\" x=\"{left}\" y=\"{top}\" width=\"{width}\" height=\"{height}\" rx=\"7\" fill=\"{fill}\" stroke=\"{stroke}\" stroke-width=\"1.5\"/>\n"
        );
        let middle = top + height / 2.0;
        let title_y = if detail.is_empty() { middle + 5.0 } else { middle - 2.0 };
        self.text(
            (centre, title_y),
            &format!(
                "class=\"{class}\" text-anchor=\"middle\" font-size=\"14\" font-weight=\"bold\""
            ),
            &fitted(title, width / 8.5),
        );
        if !detail.is_empty() {
            self.text(
                (centre, middle + 14.0),
                &format!("class=\"{class}\" text-anchor=\"middle\" font-size=\"11\""),
                &fitted(detail, width / 6.5),
            );
        }
    }

    fn text(&mut self, (x, y): (f64, f64), style: &str, text: &str) {
        self.above += &format!("<text x=\"{x}\" y=\"{y}\" {style}>{}</text>\n", escape(text));
    }
}

fn fitted(text: &str, room_chars: f64) -> String {
    let room = room_chars as usize;
    if text.chars().count() <= room {
        text.into()
    } else {
        text.chars().take(room - 1).chain(['…']).collect()
    }
}
