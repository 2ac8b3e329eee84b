//! The report as one page that needs no other file.

use quick_xml::escape::escape;

use super::plots::{self, Plot};
use super::report::{Report, Rows};
use crate::failure::Failure;

const STYLE: &str = "\
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff; \
  max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0; \
  font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; text-align: right; white-space: nowrap; \
  border-bottom: 1px solid #d0d7de }
th:first-child, td:first-child { text-align: left }
ul { color: #4b535c; padding-left: 1.2rem }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)); \
  gap: 1.5rem }
figure { margin: 0 } figcaption { font-weight: 600 } svg { width: 100%; height: auto }";

pub(super) fn page(report: &Report) -> Result<String, Failure> {
    let title = escape(report.title());
    let plots = plots::draw_all(report)
        .map_err(|error| Failure::failed(format!("cannot draw the plots: {error}")))?;

    let mut page = format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tightknit simulation: {title}</title>
<style>
{STYLE}
</style>
<h1>Simulation: {title}</h1>
"#
    );
    page += &table(&report.summary());
    page += &list(&report.legend());
    if let Some(waits) = report.waits_by_size() {
        page += &table(&waits);
    }
    page += "<div class=\"plots\">\n";
    for Plot { caption, svg } in plots {
        page += &format!("<figure><figcaption>{caption}</figcaption>\n{svg}</figure>\n");
    }
    page += "</div>\n<h2>Notes</h2>\n";
    page += &list(&report.notes);
    page += "</html>\n";
    Ok(page)
}

fn table(rows: &Rows) -> String {
    let mut html = "<table>\n".to_owned();
    for (index, cells) in rows.iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        html += "<tr>";
        for cell in cells {
            html += &format!("<{tag}>{}</{tag}>", escape(cell));
        }
        html += "</tr>\n";
    }
    html + "</table>\n"
}

fn list(items: &[impl AsRef<str>]) -> String {
    let mut html = "<ul>\n".to_owned();
    for item in items {
        html += &format!("<li>{}</li>\n", escape(item.as_ref()));
    }
    html + "</ul>\n"
}
