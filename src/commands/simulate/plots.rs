//! The report's plots, as SVG. They hold no text from the inputs.

use plotters::prelude::*;
use tightknit_scheduler::simulation::{Outcome, Sample};

use super::report::Report;

const SIZE: (u32, u32) = (580, 300);
const FONT: (&str, u32) = ("sans-serif", 16);
/// Okabe and Ito's colours, which stay apart for the colour-blind.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
];

type Drawn<T> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

/// Each plot, after its caption.
pub(super) fn all(report: &Report) -> Drawn<Vec<(&'static str, String)>> {
    let of_all_gpus = |gpus: f64| 100.0 * gpus / report.gpus as f64;
    let mut plots = vec![
        (
            "Multi-GPU jobs with a worse set, %",
            bars(report, |outcome| 100.0 * outcome.worse_than_ideal)?,
        ),
        ("Fragmentation, %", bars(report, |outcome| 100.0 * outcome.fragmentation)?),
        ("GPUs in use, %", lines(report, |sample| of_all_gpus(sample.busy_gpus))?),
        (
            "Free GPUs on partly used nodes, % of all GPUs",
            lines(report, |sample| of_all_gpus(sample.stranded_gpus))?,
        ),
    ];
    if report.timed {
        plots.push((
            "Mean wait, minutes",
            bars(report, |outcome| outcome.wait_seconds.mean / 60.0)?,
        ));
        plots.push(("Jobs in line", lines(report, |sample| sample.waiting_jobs)?));
    }
    Ok(plots)
}

fn svg(draw: impl FnOnce(&mut ChartBuilder<SVGBackend>) -> Drawn<()>) -> Drawn<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    draw(ChartBuilder::on(&area).margin(10).x_label_area_size(40).y_label_area_size(50))?;
    area.present()?;
    drop(area);
    Ok(svg)
}

fn highest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(1.0, f64::max)
}

fn bars(report: &Report, value: impl Fn(&Outcome) -> f64) -> Drawn<String> {
    let results = &report.results;
    let name = |place: &f64| match results.get(place.round() as usize) {
        Some(outcome) if (place - place.round()).abs() < 0.01 => outcome.policy.name().into(),
        _ => String::new(),
    };
    svg(|builder| {
        let top = 1.15 * highest(results.iter().map(&value));
        let mut chart = builder.build_cartesian_2d(-0.5..results.len() as f64 - 0.5, 0.0..top)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh()
            .max_light_lines(0)
            .y_labels(6)
            .label_style(FONT)
            .x_labels(results.len() + 1)
            .x_label_formatter(&name)
            .draw()?;
        for (at, (outcome, colour)) in results.iter().zip(COLOURS).enumerate() {
            let (middle, height) = (at as f64, value(outcome));
            chart.draw_series([Rectangle::new(
                [(middle - 0.35, 0.0), (middle + 0.35, height)],
                colour.filled(),
            )])?;
            chart.draw_series([EmptyElement::at((middle, height))
                + Text::new(format!("{height:.1}"), (-12, -16), FONT)])?;
        }
        Ok(())
    })
}

fn lines(report: &Report, value: impl Fn(&Sample) -> f64) -> Drawn<String> {
    let samples = || report.results.iter().flat_map(|outcome| &outcome.timeline);
    let end = highest(samples().map(|sample| sample.seconds));
    let (axis, unit) = match end {
        _ if !report.timed => ("Jobs offered", 1.0),
        ..7200.0 => ("Minutes", 60.0),
        ..1e6 => ("Hours", 3600.0),
        _ => ("Days", 86_400.0),
    };
    svg(|builder| {
        // The room on the right is for the legend.
        let mut chart = builder.build_cartesian_2d(
            0.0..1.3 * end / unit,
            0.0..1.05 * highest(samples().map(&value)),
        )?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .x_labels(7)
            .y_labels(6)
            .label_style(FONT)
            .x_desc(axis)
            .draw()?;
        for (outcome, colour) in report.results.iter().zip(COLOURS) {
            let points =
                outcome.timeline.iter().map(|sample| (sample.seconds / unit, value(sample)));
            let key = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3));
            chart
                .draw_series(LineSeries::new(points, colour))?
                .label(outcome.policy.name())
                .legend(key);
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .label_font(FONT)
            .background_style(WHITE)
            .draw()
    })
}
