//! A rolling deploy from the last release to today's library, with both in one program.

mod prefix;
mod roles;
mod sharing;
mod sides;
mod stored;
