//! Text for a terminal. Nothing that a server holds may drive it.

use std::io::Write;
use std::time::Duration;

/// The first row is the heading.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    // One long cell must not pad every row.
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn span(span: Option<Duration>) -> String {
    let Some(span) = span else { return "-".into() };
    match span.as_secs() {
        0 => format!("{}ms", span.as_millis()),
        1..60 => format!("{:.1}s", span.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// JSON leaves DEL and the C1 controls as they are.
pub fn escape_controls(text: &str) -> String {
    text.chars().fold(String::new(), |mut escaped, c| {
        if c.is_control() {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)))
        } else {
            escaped.push(c)
        }
        escaped
    })
}

/// The error with its sources, which name the holder and the server.
pub fn in_full(error: lockattr::LockError) -> String {
    format!("{:#}", anyhow::Error::new(error))
}

/// `eprintln!` would panic if nobody reads it any longer, and so change our status.
pub fn print_error(message: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "lockctl: {message:#}");
}
