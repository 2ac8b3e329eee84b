//! The report as one page that needs no other file.

use quick_xml::escape::escape;

use super::plots;
use super::report::{Report, Rows};
use crate::failure::Failure;

const STYLE: &str = "\
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #d0d7de }
th:first-child, td:first-child { text-align: left }
ul { color: #4b535c; padding-left: 1.2rem }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)); gap: 1.5rem }
figure { margin: 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }";

pub(super) fn page(report: &Report) -> Result<String, Failure> {
    let title = escape(report.title());
    let plots = plots::all(report)
        .map_err(|error| Failure::failed(format!("cannot draw the plots: {error}")))?;
    let figures = plots.iter().map(|(caption, svg)| {
        format!("<figure><figcaption>{caption}</figcaption>\n{svg}</figure>\n")
    });
    Ok(format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>Tightknit simulation: {title}</title>\n<style>\n{STYLE}\n</style>\n\
         <h1>Simulation: {title}</h1>\n{}{}{}<div class=\"plots\">\n{}</div>\n<h2>Notes</h2>\n{}</html>\n",
        table(&report.summary()),
        list(&report.legend()),
        report.waits_by_size().as_ref().map(table).unwrap_or_default(),
        String::from_iter(figures),
        list(&report.notes),
    ))
}

fn table(rows: &Rows) -> String {
    let row = |(at, cells): (usize, &Vec<String>)| {
        let tag = if at == 0 { "th" } else { "td" };
        format!(
            "<tr>{}</tr>\n",
            String::from_iter(cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))))
        )
    };
    format!("<table>\n{}</table>\n", String::from_iter(rows.iter().enumerate().map(row)))
}

fn list(items: &[impl AsRef<str>]) -> String {
    format!(
        "<ul>\n{}</ul>\n",
        String::from_iter(items.iter().map(|item| format!("<li>{}</li>\n", escape(item.as_ref()))))
    )
}
