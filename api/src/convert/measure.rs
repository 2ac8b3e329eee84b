//! Converts measurements to their wire form.

use tightknit_client as wire;
use tightknit_scheduler::cluster::{Measurement, Speed};
use tightknit_scheduler::measure::{Figure, Kind, UplinkVerdict, Verdict};

pub(crate) fn node_speeds(stored: &Measurement) -> wire::NodeSpeeds {
    let mut view = wire::NodeSpeeds::default();
    view.tested_ms = stored.tested_ms;
    view.gpus = stored.gpus.map(speed);
    view.network = stored.network.map(speed);
    view.uplink = stored.uplink.map(speed);
    view.problem = stored.problem.clone();
    view
}

fn speed(stored: Speed) -> wire::Speed {
    let mut view = wire::Speed::default();
    view.kilobytes_per_second = stored.kilobytes_per_second;
    view.median = stored.median;
    view.slow = stored.is_slow;
    view.measured_ms = stored.measured_ms;
    view
}

pub(crate) fn figure(figure: &Figure) -> wire::Figure {
    let mut view = wire::Figure::default();
    view.verdict = match figure.verdict {
        Verdict::Fine => wire::Verdict::Fine,
        Verdict::Slow => wire::Verdict::Slow,
        Verdict::Unconfirmed => wire::Verdict::Unconfirmed,
        Verdict::TooFew => wire::Verdict::TooFew,
        Verdict::Failed => wire::Verdict::Failed,
        Verdict::Untested => wire::Verdict::Untested,
    };
    view.kilobytes_per_second = figure.best;
    view.median = figure.median;
    view
}

pub(crate) fn rack(verdict: &UplinkVerdict) -> wire::MeasuredRack {
    let mut view = wire::MeasuredRack::default();
    view.name = verdict.rack.to_string();
    view.slow = verdict.figure.verdict == Verdict::Slow;
    view.uplink = figure(&verdict.figure);
    view.slower_than_within = verdict.is_slower_than_within;
    view
}

/// As in `8 × NVIDIA H100`.
pub(crate) fn kind(kind: &Kind) -> String {
    let simulated = if kind.is_simulated { "simulated " } else { "" };
    let models = if kind.models.is_empty() { "GPU" } else { &kind.models };
    format!("{} × {simulated}{models}", kind.gpus)
}
