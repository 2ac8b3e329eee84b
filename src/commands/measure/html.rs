//! A measurement as one page that needs no other file.

use std::collections::BTreeMap;

use quick_xml::escape::escape;
use tightknit_client::{Figure, MeasuredNode, Measurement, Verdict};
use tightknit_topology::Topology;

use super::pair_speed;
use super::report::{self, NODE_HEADINGS, RACK_HEADINGS, node_row, rack_row};

const STYLE: &str = "\
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; margin: 2rem; background: #fff }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; text-align: left; border-bottom: 1px solid #d0d7de }
.cell { display: inline-block; width: 2.6rem; margin: 1px; text-align: center; font-size: .8rem }
.slow { outline: 2px solid #1b1f24; outline-offset: -2px; font-weight: 700 }";

/// Shares of the usual speed, with their colours: darker as they fall.
const SHADES: [(f64, &str); 5] =
    [(0.9, "#e3eef7"), (0.75, "#fee8c8"), (0.6, "#fdbb84"), (0.4, "#fc8d59"), (0.0, "#ef6548")];
const NO_FIGURE: &str = "#eeeeee";

fn shade(share: Option<f64>) -> &'static str {
    let found = share.and_then(|share| SHADES.iter().find(|&&(least, _)| share >= least));
    found.map_or(NO_FIGURE, |&(_, colour)| colour)
}

fn page(summary: &[String], body: &str) -> String {
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <title>Tightknit measurement</title>\n<style>\n{STYLE}\n</style>\n<h1>Measurement</h1>\n"
    );
    for sentence in summary {
        page += &format!("<p>{}</p>\n", escape(sentence));
    }
    page + body + "</html>\n"
}

pub(super) fn cluster_page(measurement: &Measurement) -> String {
    let nodes = &measurement.nodes;
    let mut body = heat_map("Between nodes", nodes, |node| &node.network);
    body += &heat_map("Within each node", nodes, |node| &node.gpus);
    if !measurement.racks.is_empty() {
        body += &table("Racks", RACK_HEADINGS, measurement.racks.iter().map(rack_row));
    }
    body += &table("Nodes", NODE_HEADINGS, nodes.iter().map(node_row));
    page(&report::summary(measurement), &body)
}

/// A row for each rack, and a cell for each node.
fn heat_map(
    title: &str,
    nodes: &[MeasuredNode],
    figure_of: fn(&MeasuredNode) -> &Figure,
) -> String {
    if nodes.iter().all(|node| figure_of(node).verdict == Verdict::Untested) {
        return String::new();
    }
    let mut racks = BTreeMap::<&str, String>::new();
    for node in nodes {
        let figure = figure_of(node);
        let share = report::share(figure);
        let class = if figure.verdict == Verdict::Slow { "cell slow" } else { "cell" };
        let text = share.map_or("–".into(), |share| format!("{:.0}", 100.0 * share));
        *racks.entry(node.rack.as_deref().unwrap_or_default()).or_default() += &format!(
            "<span class=\"{class}\" style=\"background: {}\" title=\"{}\">{text}</span>",
            shade(share),
            escape(&node.name),
        );
    }
    let mut html = format!("<h2>{title}, in percent of the median</h2>\n<table>\n");
    for (rack, cells) in racks {
        html += &format!("<tr><th>{}</th><td>{cells}</td></tr>\n", escape(rack));
    }
    html + "</table>\n"
}

fn table<const N: usize>(
    title: &str,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let headings = headings.map(|heading| format!("<th>{heading}</th>")).concat();
    let mut html = format!("<h2>{title}</h2>\n<table>\n<tr>{headings}</tr>\n");
    for row in rows {
        html += &format!(
            "<tr>{}</tr>\n",
            row.map(|cell| format!("<td>{}</td>", escape(cell))).concat()
        );
    }
    html + "</table>\n"
}

pub(super) fn machine_page(topology: &Topology, summary: &str) -> String {
    let speed = |a, b| pair_speed(topology, a, b);
    let fastest = topology.links().filter_map(|(a, b, _)| speed(a, b)).fold(0.0, f64::max);
    let gpus = 0..topology.gpu_count();
    let mut html = "<h2>Between GPUs, in GB/s</h2>\n<table>\n<tr><th></th>".to_owned();
    for gpu in gpus.clone() {
        html += &format!("<th>GPU{gpu}</th>");
    }
    for from in gpus.clone() {
        html += &format!("</tr>\n<tr><th>GPU{from}</th>");
        for speed in gpus.clone().map(|to| speed(from, to)) {
            let colour = shade(speed.map(|speed| speed / fastest));
            let text = speed.map(|speed| format!("{speed:.2}")).unwrap_or_default();
            html += &format!("<td style=\"background: {colour}\">{text}</td>");
        }
    }
    page(&[summary.into()], &(html + "</tr>\n</table>\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        let mut node = MeasuredNode::default();
        node.name = "\"><b>".into();
        node.rack = Some("<b>".into());
        node.problem = Some("<b>".into());
        node.network.verdict = Verdict::Failed;
        let mut measurement = Measurement::default();
        measurement.nodes.push(node);
        let page = cluster_page(&measurement);
        assert!(page.contains("&lt;b&gt;") && !page.contains("<b>"), "{page}");
    }
}
