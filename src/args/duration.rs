//! Lengths of time, as people type them.

use jiff::{Span, SpanRelativeTo, Unit};

const HOW_TO_WRITE: &str = "give a time with its unit, such as 90s, 30m, 2h, 1h30m or 3d, or as in \
                            Slurm, 02:00:00 or 1-12:00:00";

/// Parses a time limit into whole seconds. A bare number is refused, since Slurm would read it as
/// minutes and our other flags as seconds.
pub fn parse_seconds(text: &str) -> Result<u32, &'static str> {
    let text = text.trim();
    let seconds = match text.split_once('-') {
        Some((days, clock)) if clock.contains(':') => {
            seconds_of(&format!("{days}d")).zip(seconds_of(clock)).map(|(days, clock)| days + clock)
        }
        _ => seconds_of(text),
    };
    let seconds = seconds.filter(|seconds| (1.0..=f64::from(u32::MAX)).contains(seconds));
    Ok(seconds.ok_or(HOW_TO_WRITE)? as u32)
}

fn seconds_of(text: &str) -> Option<f64> {
    let span: Span = text.parse().ok()?;
    span.total((Unit::Second, SpanRelativeTo::days_are_24_hours())).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_unit() {
        for (text, seconds) in [
            ("90s", 90),
            ("1h30m", 5400),
            ("2d", 172_800),
            ("02:00:00", 7200),
            ("1-12:00:00", 129_600),
        ] {
            assert_eq!(parse_seconds(text), Ok(seconds), "{text}");
        }
        for text in ["", "60", "0s", "-1h", "30:00", "1 month", "9999999d"] {
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }
}
