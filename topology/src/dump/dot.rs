//! Writes a node's diagram in Graphviz's language.

use super::diagram::{Diagram, DirectLink, Part, Role, Spoke, stroke_width};
use crate::graph::Topology;

impl Topology {
    /// The node for Graphviz, with the GPUs of `chosen` highlighted.
    pub fn to_dot(&self, chosen: &[usize]) -> String {
        let diagram = Diagram::new(self);
        let mut lines = vec![
            format!("label={}; labelloc=t; fontname=\"sans-serif\";", quoted(&diagram.title)),
            "node [shape=box, style=\"rounded,filled\", fontname=\"sans-serif\"];".into(),
            "edge [color=\"#94a3b8\", fontname=\"sans-serif\", fontsize=10];".into(),
        ];

        let mut socket_ids = Vec::new();
        for socket in &diagram.sockets {
            socket_ids.push(add_part(socket, chosen, &mut lines));
        }
        for [left, right] in socket_ids.array_windows() {
            lines.push(format!("{left} -- {right} [style=dashed, constraint=false];"));
        }
        for link in &diagram.direct_links {
            let DirectLink { a, b, nvlinks } = *link;
            let style = nvlink_style(nvlinks, link.is_within(chosen));
            lines.push(format!("GPU{a} -- GPU{b} [{style}, constraint=false];"));
        }
        for (index, spokes) in diagram.nvswitches.iter().enumerate() {
            lines.push(format!("nvswitch{index} [label=NVSwitch, fillcolor=\"#dcfce7\"];"));
            for &Spoke { gpu, nvlinks } in spokes {
                let style = nvlink_style(nvlinks, chosen.contains(&gpu));
                lines.push(format!("GPU{gpu} -- nvswitch{index} [{style}];"));
            }
        }
        format!("graph node_topology {{\n  {}\n}}\n", lines.join("\n  "))
    }
}

fn nvlink_style(nvlinks: u8, is_chosen: bool) -> String {
    let colour = if is_chosen { "#d97706" } else { "#15803d" };
    format!("label=NV{nvlinks}, color=\"{colour}\", penwidth={:.1}", stroke_width(nvlinks))
}

/// Adds a part and all below it, and returns its id.
fn add_part(part: &Part, chosen: &[usize], lines: &mut Vec<String>) -> String {
    let id = match part.role {
        Role::Gpu(index) => format!("GPU{index}"),
        _ => format!("part{}", lines.len()),
    };
    let fill = match part.role {
        Role::Gpu(index) if chosen.contains(&index) => "#fbbf24",
        Role::Gpu(_) => "#dcfce7",
        Role::Nic => "#dbeafe",
        Role::Socket | Role::Switch => "#e2e8f0",
    };
    let label = format!("{}\n{}", part.title, part.detail);
    lines.push(format!("{id} [label={}, fillcolor=\"{fill}\"];", quoted(label.trim_end())));
    for child in &part.children {
        let child_id = add_part(child, chosen, lines);
        lines.push(format!("{id} -- {child_id};"));
    }
    id
}

fn quoted(text: &str) -> String {
    let escaped =
        text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', "\\n");
    format!("\"{escaped}\"")
}
