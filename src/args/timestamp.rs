//! Points in time, as people type them and as we print them.

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};

/// Explains the flags that [`parse_time`] reads.
pub const TIME_HELP: &str = "A TIME is as in 2026-01, 2026-01-31 or 2026-01-31T09:00, in UTC \
    unless it has an offset; or as in 2h, 7d or '3 months' for so long ago; or now, today or \
    yesterday. A day or month stands for its first moment.";

/// Milliseconds since 1970 as a time in UTC, to the second. A number out of range stays a number.
pub fn format_time(milliseconds: u64) -> String {
    match Timestamp::from_second((milliseconds / 1000) as i64) {
        Ok(time) => time.to_string(),
        Err(_) => milliseconds.to_string(),
    }
}

/// A length of time in at most two units, as in `45s`, `12m`, `3h05m` or `2d03h`.
pub fn format_span(milliseconds: u64) -> String {
    let seconds = milliseconds / 1000;
    let minutes = seconds / 60;
    let hours = minutes / 60;
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m"),
        3600..86_400 => format!("{hours}h{:02}m", minutes % 60),
        _ => format!("{}d{:02}h", hours / 24, hours % 24),
    }
}

/// This machine's time, in milliseconds since 1970.
pub fn now_ms() -> u64 {
    Timestamp::now().as_millisecond().try_into().unwrap_or(0)
}

/// Parses a TIME into milliseconds since 1970. An earlier time is 0.
pub fn parse_time(text: &str) -> Result<u64, &'static str> {
    match time_of(text.trim(), Timestamp::now()) {
        Ok(time) => Ok(time.as_millisecond().try_into().unwrap_or(0)),
        Err(_) => Err("give a time such as 2026-01-31T09:00, or 2h for two hours ago"),
    }
}

fn time_of(text: &str, now: Timestamp) -> Result<Timestamp, jiff::Error> {
    if let Ok(time_with_offset) = text.parse() {
        return Ok(time_with_offset);
    }
    if let Ok(time) = text.parse::<DateTime>() {
        return TimeZone::UTC.to_timestamp(time);
    }
    if let Ok(first_of_month) = format!("{text}-01").parse::<Date>() {
        return TimeZone::UTC.to_timestamp(first_of_month.into());
    }

    // Days and months can be subtracted only from a time that has a zone.
    let now = now.to_zoned(TimeZone::UTC);
    let time = match text.to_ascii_lowercase().as_str() {
        "now" => now,
        "today" => now.start_of_day()?,
        "yesterday" => now.yesterday()?.start_of_day()?,
        _ => {
            // Slurm writes `now-7days`.
            let span: Span = text.strip_prefix("now-").unwrap_or(text).parse()?;
            now.checked_sub(span.abs())?
        }
    };
    Ok(time.timestamp())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_forms_that_people_type_are_read() {
        let now: Timestamp = "2026-03-15T12:30:00Z".parse().unwrap();
        for (text, expected) in [
            ("2026-01", "2026-01-01T00:00:00Z"),
            ("2026-01-31", "2026-01-31T00:00:00Z"),
            ("2026-01-31 09:00", "2026-01-31T09:00:00Z"),
            ("2026-01-31T09:00+02:00", "2026-01-31T07:00:00Z"),
            ("now", "2026-03-15T12:30:00Z"),
            ("Today", "2026-03-15T00:00:00Z"),
            ("yesterday", "2026-03-14T00:00:00Z"),
            ("90m", "2026-03-15T11:00:00Z"),
            ("1 week ago", "2026-03-08T12:30:00Z"),
            ("now-7days", "2026-03-08T12:30:00Z"),
            ("3 months", "2025-12-15T12:30:00Z"),
            ("1y", "2025-03-15T12:30:00Z"),
        ] {
            assert_eq!(time_of(text, now).unwrap().to_string(), expected, "{text}");
        }
        for text in ["", "7", "soon", "2026-13", "31.01.2026", "99999999999y"] {
            assert!(time_of(text, now).is_err(), "{text}");
        }
    }
}
