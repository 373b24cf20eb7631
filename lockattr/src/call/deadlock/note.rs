//! What a client tells the others of its waits. docs/protocol.md gives the format.

use std::sync::Arc;

use crate::types::info::Waiter;
use crate::types::key::{Key, Prefix};
use crate::types::options::Limit;
use crate::types::token::{self, escape, unescape};

const MARKER: &str = "lockattr-waits1";

/// Further notes are left off the board.
const MAX_BYTES: usize = 256 * 1024;

/// One wait. The order is that in which waits would end, and is the same for every client.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Note {
    /// In ms of the Unix time, or the highest for never.
    pub(super) ends: u64,
    /// Made for this note alone. It names the waiter and its client.
    pub(super) token: Arc<str>,
    pub(super) limit: Limit,
    /// The keys that cannot be released until it ends, each with its token's serial. A token can
    /// also lie on a key that its call has yet to get, or has given back.
    pub(super) holds: Vec<(Key, u64)>,
    /// Any one of these ends it.
    pub(super) wants: Vec<Key>,
}

impl Note {
    pub(super) fn waiter(&self) -> Waiter {
        Waiter::new(&self.token, self.limit)
    }

    pub(super) fn client(&self) -> &str {
        token::origin(&self.token).map_or("", |origin| origin.client)
    }

    fn parse(line: &str) -> Option<Self> {
        let hold = |word: &str| {
            let (key, serial) = word.split_once('=')?;
            Some((unescape(key).into(), serial.parse().ok()?))
        };
        let mut words = line.split(' ');
        Some(Self {
            token: words.next()?.into(),
            ends: words.next()?.parse().ok()?,
            limit: Limit(words.next()?.parse().ok()?),
            holds: words.next()?.split(',').map(hold).collect::<Option<_>>()?,
            wants: words.map(|key| unescape(key).into()).collect(),
        })
    }
}

#[derive(Default)]
pub(super) struct Board {
    /// One more than that of the last version that the server confirmed before this one was written.
    pub(super) version: u64,
    pub(super) notes: Vec<Arc<Note>>,
}

impl Board {
    pub(super) fn name(prefix: &Prefix, client: &str) -> Key {
        format!("{}lockattr:waits:{client}", prefix.as_str()).into()
    }

    pub(super) fn print(&self) -> Arc<str> {
        let mut text = format!("{MARKER} {:020}", self.version);
        for note in &self.notes {
            let holds = note.holds.iter().map(|(key, serial)| format!("{}={serial}", escape(key)));
            let holds = holds.collect::<Vec<_>>().join(",");
            let mut line = format!("\n{} {} {} {holds}", note.token, note.ends, note.limit.0);
            line.extend(note.wants.iter().map(|key| format!(" {}", escape(key))));
            if text.len() + line.len() <= MAX_BYTES {
                text.push_str(&line);
            }
        }
        text.into()
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut lines = text.strip_prefix(MARKER)?.lines();
        let version = lines.next()?.trim().parse().ok()?;
        Some(Self { version, notes: lines.filter_map(Note::parse).map(Arc::new).collect() })
    }
}
