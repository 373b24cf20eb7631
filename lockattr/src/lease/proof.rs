//! The text of a proof, which `lockattr.verify` reads: `v1:COUNT[KEY=FENCE,...]`.
//!
//! It is ASCII with no quotes, spaces or backslashes, so it passes through any driver and encoding.
//! No key can contain the closing bracket, so a proof that was cut short is never a valid one.

use std::fmt::{self, Write};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::Instant;

/// `verify` may refuse a proof whose latest draw is a week old, so a hold draws again at this age.
pub(super) const DRAW_AGAIN: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy)]
pub(super) struct Draw {
    pub(super) number: i64,
    pub(super) at: Instant,
}

/// The numbers that one hold has drawn.
#[derive(Default)]
pub(super) struct Draws {
    pub(super) fence: OnceCell<Draw>,
    /// It only shows that the hold has lasted until then.
    pub(super) latest: Mutex<Option<Draw>>,
}

pub(super) struct Proof<'a> {
    /// Each key, prefix included, with the fence of the hold that took it.
    pub(super) fences: Vec<(&'a str, i64)>,
    /// A number at whose draw every key was still held, if that is later than the oldest fence.
    pub(super) held_at: Option<i64>,
}

impl fmt::Display for Proof<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v1:{}", self.fences.len() + usize::from(self.held_at.is_some()))?;
        for (index, (key, fence)) in self.fences.iter().enumerate() {
            f.write_char(if index == 0 { '[' } else { ',' })?;
            for byte in key.bytes() {
                if byte.is_ascii_alphanumeric() || b":._-".contains(&byte) {
                    f.write_char(byte.into())?;
                } else {
                    // Octal, because PostgreSQL decodes that in one call.
                    write!(f, "~{byte:03o}")?;
                }
            }
            write!(f, "={fence}")?;
        }
        // No key has that byte. A schema that takes this for a key sees a new one each time, and passes it.
        if let Some(number) = self.held_at {
            write!(f, ",~377{number}={number}")?;
        }
        f.write_char(']')
    }
}
