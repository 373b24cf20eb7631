//! Owner tokens: `lockattr1:<client>:<serial>:<process>:<host>:<function>`.
//!
//! A token is unique through its first three fields. The rest tells rivals who holds the lock.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const MARKER: &str = "lockattr1:";

#[derive(Clone)]
pub(crate) struct Token {
    pub(crate) text: Arc<str>,
    pub(crate) serial: u64,
}

/// Who a client is.
pub(crate) struct Identity {
    /// Random, in hex.
    pub(crate) client: String,
    pub(crate) process: u32,
    pub(crate) host: String,
}

/// One client's source of tokens.
pub(crate) struct Mint {
    client: Arc<str>,
    origin: String,
    next: AtomicU64,
}

impl Mint {
    pub(crate) fn new(identity: Identity) -> Self {
        let mut origin = format!("{}:", identity.process);
        push_word(&mut origin, &identity.host.replace(':', "?"), 64);
        Self { client: identity.client.into(), origin, next: AtomicU64::new(1) }
    }

    pub(crate) fn client(&self) -> &Arc<str> {
        &self.client
    }

    pub(crate) fn token(&self, function: &str) -> Token {
        let serial = self.next.fetch_add(1, Ordering::Relaxed);
        let mut text = String::with_capacity(80 + self.origin.len() + function.len());
        let _ = write!(text, "{MARKER}{}:{serial}:{}:", self.client, self.origin);
        push_word(&mut text, function, 200);
        Token { text: text.into(), serial }
    }
}

/// The last `limit` characters. The queue's format needs tokens without spaces, under 400 bytes.
fn push_word(text: &mut String, word: &str, limit: usize) {
    let tail = word.bytes().skip(word.len().saturating_sub(limit));
    text.extend(tail.map(|byte| if byte.is_ascii_graphic() { char::from(byte) } else { '?' }));
}

impl Token {
    /// Any token's text, with the serial that it has if it is one of ours.
    pub(crate) fn from_text(text: &str) -> Self {
        let field = text.strip_prefix(MARKER).and_then(|fields| fields.split([':', ',']).nth(1));
        Self {
            text: text.into(),
            serial: field.and_then(|serial| serial.parse().ok()).unwrap_or(0),
        }
    }
}

pub(crate) struct Origin<'a> {
    pub(crate) process: u32,
    pub(crate) host: &'a str,
    pub(crate) function: &'a str,
}

/// Who made a token, if it is one of ours.
pub(crate) fn origin(token: &str) -> Option<Origin<'_>> {
    let mut fields = token.strip_prefix(MARKER)?.splitn(5, ':').skip(2);
    Some(Origin {
        process: fields.next()?.parse().ok()?,
        host: fields.next()?,
        function: fields.next()?,
    })
}
