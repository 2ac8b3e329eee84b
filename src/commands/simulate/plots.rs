//! The report's plots, as SVG. They hold no text from the inputs.

use plotters::prelude::*;
use tightknit_scheduler::simulation::{Outcome, Rule, Sample};

use super::report::Report;

const SIZE: (u32, u32) = (580, 300);
const FONT: (&str, u32) = ("sans-serif", 16);
/// For the names under the bars, which must not touch.
const SMALL_FONT: (&str, u32) = ("sans-serif", 13);
/// Okabe and Ito's colours, which stay apart for the colour-blind.
const COLOURS: [RGBColor; Rule::ALL.len()] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(240, 228, 66),
];

type DrawResult<T> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

pub(super) struct Plot {
    pub caption: &'static str,
    pub svg: String,
}

/// The unit in which a line chart shows a sample's time.
struct TimeAxis {
    label: &'static str,
    seconds_per_unit: f64,
}

pub(super) fn draw_all(report: &Report) -> DrawResult<Vec<Plot>> {
    let percent_of_gpus = |gpus: f64| 100.0 * gpus / report.gpus as f64;
    let mut plots = vec![
        Plot {
            caption: "Multi-GPU jobs with a worse set, %",
            svg: bar_chart(report, |outcome| 100.0 * outcome.worse_than_ideal)?,
        },
        Plot {
            caption: "Fragmentation, %",
            svg: bar_chart(report, |outcome| 100.0 * outcome.fragmentation)?,
        },
        Plot {
            caption: "GPUs in use, %",
            svg: line_chart(report, |sample| percent_of_gpus(sample.busy_gpus))?,
        },
        Plot {
            caption: "Free GPUs on partly used nodes, % of all GPUs",
            svg: line_chart(report, |sample| percent_of_gpus(sample.stranded_gpus))?,
        },
    ];
    if report.timed {
        plots.push(Plot {
            caption: "Mean wait, minutes",
            svg: bar_chart(report, |outcome| outcome.wait_seconds.mean / 60.0)?,
        });
        plots.push(Plot {
            caption: "Jobs in line",
            svg: line_chart(report, |sample| sample.waiting_jobs)?,
        });
    }
    Ok(plots)
}

/// Gives `draw` an empty chart, and returns what it drew.
fn to_svg(
    draw: impl FnOnce(&mut ChartBuilder<SVGBackend>) -> DrawResult<()>,
) -> DrawResult<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    draw(ChartBuilder::on(&area).margin(10).x_label_area_size(40).y_label_area_size(50))?;
    area.present()?;
    drop(area);
    Ok(svg)
}

/// The highest of the values, and at least 1, so that an axis is never empty.
fn axis_end(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(1.0, f64::max)
}

/// A bar for each rule. The bars stand at x = 0, 1, 2 and so on.
fn bar_chart(report: &Report, value: impl Fn(&Outcome) -> f64) -> DrawResult<String> {
    let results = &report.results;
    let rule_at = |x: &f64| {
        let is_under_a_bar = (x - x.round()).abs() < 0.01;
        match results.get(x.round() as usize) {
            Some(outcome) if is_under_a_bar => outcome.policy.name().into(),
            _ => String::new(),
        }
    };
    // The room at the top is for the figures above the bars.
    let top = 1.15 * axis_end(results.iter().map(&value));
    to_svg(|builder| {
        let mut chart = builder.build_cartesian_2d(-0.5..results.len() as f64 - 0.5, 0.0..top)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .y_labels(6)
            .label_style(FONT)
            .x_label_style(SMALL_FONT)
            .x_labels(results.len() + 1)
            .x_label_formatter(&rule_at)
            .draw()?;
        for (index, (outcome, colour)) in results.iter().zip(COLOURS).enumerate() {
            let x = index as f64;
            let height = value(outcome);
            let bar = Rectangle::new([(x - 0.35, 0.0), (x + 0.35, height)], colour.filled());
            chart.draw_series([bar])?;
            let figure = Text::new(format!("{height:.1}"), (-12, -16), FONT);
            chart.draw_series([EmptyElement::at((x, height)) + figure])?;
        }
        Ok(())
    })
}

/// A line for each rule, over the time of the simulation.
fn line_chart(report: &Report, value: impl Fn(&Sample) -> f64) -> DrawResult<String> {
    let samples = || report.results.iter().flat_map(|outcome| &outcome.timeline);
    let end_seconds = axis_end(samples().map(|sample| sample.seconds));
    let axis = time_axis(report, end_seconds);
    // The room on the right is for the legend.
    let right = 1.4 * end_seconds / axis.seconds_per_unit;
    let top = 1.05 * axis_end(samples().map(&value));
    let point = |sample: &Sample| (sample.seconds / axis.seconds_per_unit, value(sample));
    to_svg(|builder| {
        let mut chart = builder.build_cartesian_2d(0.0..right, 0.0..top)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .x_labels(7)
            .y_labels(6)
            .label_style(FONT)
            .x_desc(axis.label)
            .draw()?;
        for (outcome, colour) in report.results.iter().zip(COLOURS) {
            let line = LineSeries::new(outcome.timeline.iter().map(point), colour);
            let key = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3));
            chart.draw_series(line)?.label(outcome.policy.name()).legend(key);
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .label_font(FONT)
            .background_style(WHITE)
            .draw()
    })
}

fn time_axis(report: &Report, end_seconds: f64) -> TimeAxis {
    // Jobs without times are offered one a second.
    if !report.timed {
        return TimeAxis { label: "Jobs offered", seconds_per_unit: 1.0 };
    }
    match end_seconds {
        ..7200.0 => TimeAxis { label: "Minutes", seconds_per_unit: 60.0 },
        ..1e6 => TimeAxis { label: "Hours", seconds_per_unit: 3600.0 },
        _ => TimeAxis { label: "Days", seconds_per_unit: 86_400.0 },
    }
}
