//! A rolling deploy from the last release to today's library, with both in one program.

mod prefix;
mod sharing;
mod sides;
mod stored;
