//! Lengths of time as people type them.

use std::time::Duration;

use crate::ParseError;
use crate::decimal::{Decimal, why_not_a_number};

/// The longest duration, a year. Many times this can be added to an `Instant` without overflow.
pub const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Reads `500ms`, `1s`, `1.5s`, `2m`, `1h` or `0`.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    const ADVICE: &str = "write it like 500ms, 1s, 2m, 1h or 0";
    const SECOND_NS: u64 = 1_000_000_000;
    let error = |reason| ParseError::new(text, "a duration", reason);
    let (number, unit) =
        Decimal::with_unit(text).ok_or_else(|| error(why_not_a_number(text, ADVICE)))?;
    let unit_ns = match unit.as_str() {
        "" if number.is_zero() => 0,
        "" => return Err(error("it needs a unit: ms, s, m or h")),
        "ms" => SECOND_NS / 1000,
        "s" | "sec" => SECOND_NS,
        "m" | "min" => 60 * SECOND_NS,
        "h" => 3600 * SECOND_NS,
        _ => return Err(error(ADVICE)),
    };
    number
        .times(unit_ns, MAX_DURATION.as_secs() * SECOND_NS)
        .map(Duration::from_nanos)
        .ok_or_else(|| error("the longest is 8760h, a year"))
}
