//! Durations as people type them: `250ms`, `10 s`, `1.5s`, `1m30s`, `2 hours`.

use std::time::Duration;

const SECOND: u128 = 1_000_000_000;

/// Nanoseconds and spellings, largest first.
const UNITS: [(u128, &[&str]); 7] = [
    (604_800 * SECOND, &["w", "week", "weeks"]),
    (86_400 * SECOND, &["d", "day", "days"]),
    (3600 * SECOND, &["h", "hr", "hrs", "hour", "hours"]),
    (60 * SECOND, &["m", "min", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"]),
    (1000, &["us", "µs", "micros", "microsecond", "microseconds"]),
];

/// For an error message.
pub const UNIT_NAMES: &str = "the units are ms, s, m, h and d";

/// The error says what is wrong, and may quote a part of the text.
pub fn parse(text: &str) -> Result<Duration, String> {
    let mut rest = text.trim();
    if rest.starts_with('-') {
        return Err("a duration cannot be negative".into());
    }
    let (mut total, mut previous) = (0, u128::MAX);
    loop {
        let (number, after) = split(rest, |c| c.is_ascii_digit() || matches!(c, '.' | ',' | '_'));
        let (name, after) = split(after.trim_start(), char::is_alphabetic);
        if number.is_empty() {
            return Err(format!("write a number and a unit, such as \"10s\"; {UNIT_NAMES}"));
        }
        if number.contains(',') {
            return Err(format!(
                "the comma in `{number}` is ambiguous: write fractions with a point, and thousands with nothing"
            ));
        }
        let unit = unit(number, name)?;
        if unit >= previous {
            return Err("give each unit once, largest first, such as \"1m30s\"".into());
        }
        previous = unit;
        total += nanoseconds(number, unit)?;
        if after.is_empty() {
            return u64::try_from(total).map(Duration::from_nanos).map_err(|_| TOO_LONG.into());
        }
        let after = after.trim_start_matches([' ', ',']);
        rest = after.strip_prefix("and ").unwrap_or(after);
    }
}

const TOO_LONG: &str = "it is too long to represent";

fn split(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}

fn unit(number: &str, name: &str) -> Result<u128, String> {
    match name {
        "" => Err(format!(
            "`{number}` has no unit: write \"{number}s\" or \"{number}ms\"; {UNIT_NAMES}"
        )),
        "M" => Err(format!(
            "`M` could mean minutes or months: write \"{number}m\" for minutes, or use days"
        )),
        _ => UNITS
            .iter()
            .find(|(_, names)| names.contains(&name.to_lowercase().as_str()))
            .map(|(unit, _)| *unit)
            .ok_or_else(|| format!("`{name}` is not a unit; {UNIT_NAMES}")),
    }
}

/// Whole arithmetic, so that `0.1s` is exact.
fn nanoseconds(number: &str, unit: u128) -> Result<u128, String> {
    let plain = number.replace('_', "");
    let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || fraction.contains('.') {
        return Err(format!("`{number}` is not a number"));
    }
    let scale = u32::try_from(fraction.len()).ok().and_then(|places| 10_u128.checked_pow(places));
    match (digits.parse::<u64>(), scale) {
        (Ok(digits), Some(scale)) => Ok(u128::from(digits) * unit / scale),
        _ => Err(TOO_LONG.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    #[test]
    fn reads_what_people_type() {
        for (text, millis) in [
            ("250ms", 250),
            ("10 s", 10_000),
            ("1.5s", 1500),
            (".1s", 100),
            ("1m30s", 90_000),
            (" 2 Hours ", 7_200_000),
            ("1 hour, 2 minutes and 3 seconds", 3_723_000),
            ("10_000ms", 10_000),
            ("0s", 0),
        ] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, cause) in [
            ("10", "no unit"),
            ("1m30", "no unit"),
            ("10M", "minutes or months"),
            ("1,500s", "ambiguous"),
            ("-1s", "negative"),
            ("1s1s", "each unit once"),
            ("1.2.3s", "not a number"),
            ("3 months", "not a unit"),
            ("", "a number and a unit"),
            ("PT30S", "a number and a unit"),
            ("99999999999999d", "too long"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn parts_add_up(h in 0..999_u64, m in 0..999_u64, s in 0..999_u64, ms in 0..1000_u64, gap in " ?") {
            let text = format!("{h}{gap}h{gap}{m}{gap}min{gap}{s}.{ms:03}{gap}s");
            prop_assert_eq!(parse(&text), Ok(Duration::from_millis(((h * 60 + m) * 60 + s) * 1000 + ms)));
        }

        #[test]
        fn whatever_is_accepted_has_a_number_and_ends_in_a_unit(text in "[0-9.,_ a-zMµ-]{0,8}|\\PC{0,40}|[0-9.]{0,50}[dms]") {
            if parse(&text).is_ok() {
                prop_assert!(text.contains(|c: char| c.is_ascii_digit()));
                prop_assert!(text.trim().ends_with(char::is_alphabetic));
            }
        }
    }
}
