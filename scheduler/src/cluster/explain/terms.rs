//! The words for levels and spans of time, which several explanations use.

use std::time::Duration;

use crate::cluster::model::Level;

/// What one place at a level is called.
pub(super) fn noun(level: Level) -> &'static str {
    match level {
        Level::Nvlink => "NVLink domain",
        Level::Node => "node",
        Level::Rack => "rack",
        Level::Spine => "spine",
        Level::Anywhere => "cluster",
    }
}

/// A span of time, rounded up: "45 s", "3 min", "2 h".
pub(super) fn span(time: Duration) -> String {
    match time.as_millis().div_ceil(1000) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds.div_ceil(60)),
        seconds => format!("{} h", seconds.div_ceil(3600)),
    }
}
