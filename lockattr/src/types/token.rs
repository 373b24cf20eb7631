//! Owner tokens: `lockattr2:<client>:<serial>,<since>[,<label>[,<turn>]]:<process>:<host>:<function>`.
//!
//! The part before the first comma is the token's *id*, by which a server knows an owner. The rest tells
//! rivals who holds the lock, and since when. The turns that pass a key on within a client share one id.

use std::fmt::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::Draft;

const MARKER: &str = "lockattr2:";

/// Handles and locks from Redis format 1 have tokens with this marker.
const FORMAT_1: &str = "lockattr1:";

/// It has room for every field at its longest, and fits an entry of an index in PostgreSQL.
const MAX_BYTES: usize = 1300;

/// A call's label is cut to this, which has room for a UUID and a word.
const MAX_LABEL_BYTES: usize = 64;

/// A role's label is never cut. This has room for a URL with the longest host name and a port.
pub(crate) const MAX_WHOLE_LABEL_BYTES: usize = 300;

const MAX_FUNCTION_BYTES: usize = 200;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/');

#[derive(Clone)]
pub(crate) struct Token {
    pub(crate) text: Arc<str>,
    pub(crate) serial: u64,
}

/// A user's words for one call.
pub(crate) type Label = Option<Arc<str>>;

/// Who a client is.
pub(crate) struct Identity {
    /// Random, in hex.
    pub(crate) client: String,
    pub(crate) process: u32,
    pub(crate) host: String,
    /// The Unix time, in ms.
    pub(crate) clock: fn() -> u64,
}

/// One client's source of tokens.
pub(crate) struct Mint {
    client: Arc<str>,
    origin: String,
    clock: fn() -> u64,
    next: AtomicU64,
}

impl Mint {
    pub(crate) fn new(identity: Identity) -> Self {
        let mut origin = format!("{}:", identity.process);
        push_word(&mut origin, &identity.host.replace(':', "?"), 64);
        Self {
            client: identity.client.into(),
            origin,
            clock: identity.clock,
            next: AtomicU64::new(1),
        }
    }

    pub(crate) fn client(&self) -> &Arc<str> {
        &self.client
    }

    pub(crate) fn token(&self, function: &str, label: &Label) -> Token {
        self.describe(self.next.fetch_add(1, Ordering::Relaxed), 1, function, label)
    }

    /// A token with the id of `first`, for a later turn with its key.
    pub(crate) fn for_turn(
        &self,
        first: &Token,
        turn: u64,
        function: &str,
        label: &Label,
    ) -> Token {
        self.describe(first.serial, turn, function, label)
    }

    fn describe(&self, serial: u64, turn: u64, function: &str, label: &Label) -> Token {
        let mut text = Draft::default();
        let _ = write!(text, "{MARKER}{}:{serial},{}", self.client, (self.clock)());
        if label.is_some() || turn > 1 {
            let _ = write!(text, ",{}", escape(label.as_deref().unwrap_or_default()));
        }
        if turn > 1 {
            let _ = write!(text, ",{turn}");
        }
        let _ = write!(text, ":{}:", self.origin);
        push_word(&mut text, function, MAX_FUNCTION_BYTES);
        Token { text: text.finish(), serial }
    }
}

/// The last `limit` characters.
fn push_word(text: &mut impl Write, word: &str, limit: usize) {
    let tail = &word.as_bytes()[word.len().saturating_sub(limit)..];
    for (index, part) in tail.split(|byte| !byte.is_ascii_graphic()).enumerate() {
        let _ = text.write_str(if index > 0 { "?" } else { "" });
        let _ = text.write_str(std::str::from_utf8(part).unwrap_or_default());
    }
}

/// As one word, with none of the marks that any stored format splits at.
pub(crate) fn escape(text: &str) -> impl fmt::Display {
    utf8_percent_encode(text, ESCAPED)
}

pub(crate) fn unescape(word: &str) -> String {
    percent_decode_str(word).decode_utf8_lossy().into_owned()
}

pub(crate) fn label(value: impl fmt::Display) -> Label {
    let mut text = String::new();
    let _ = write!(text, "{value}");
    let cut = (1..=MAX_LABEL_BYTES.min(text.len())).rev().find_map(|end| text.get(..end));
    cut.map(Arc::from)
}

impl Token {
    /// For text from outside. Requests are words and lines, so a token must be one short word.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let is_word = text.len() <= MAX_BYTES && text.bytes().all(|byte| byte.is_ascii_graphic());
        let is_hex = |id: &str| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let origin = origin(text).filter(|origin| is_word && is_hex(origin.client))?;
        Some(Self { text: text.into(), serial: origin.serial })
    }

    /// What a server renames the token to while it only keeps the key: a zero leads the serial.
    pub(crate) fn kept(&self) -> Self {
        let at = origin(&self.text).map_or(0, |origin| MARKER.len() + origin.client.len() + 1);
        let (start, rest) = self.text.split_at(at);
        Self { text: format!("{start}0{rest}").into(), serial: self.serial }
    }

    pub(crate) fn is_format_1(&self) -> bool {
        self.text.starts_with(FORMAT_1)
    }

    /// For text that this client has minted.
    pub(crate) fn from_text(text: &str) -> Self {
        Self { text: text.into(), serial: origin(text).map_or(0, |origin| origin.serial) }
    }
}

pub(crate) struct Origin<'a> {
    pub(crate) client: &'a str,
    pub(crate) serial: u64,
    /// Its holder has ended, and the server only keeps the key.
    pub(crate) is_kept: bool,
    /// When it was made, in ms of the Unix time.
    pub(crate) since: Option<u64>,
    label: Option<&'a str>,
    pub(crate) process: u32,
    pub(crate) host: &'a str,
    pub(crate) function: &'a str,
}

impl Origin<'_> {
    pub(crate) fn label(&self) -> Option<String> {
        self.label.filter(|label| !label.is_empty()).map(unescape)
    }
}

/// The part that stays the same from turn to turn.
pub(crate) fn id(token: &str) -> &str {
    token.split_once(',').map_or(token, |(id, _)| id)
}

/// Who made a token, if it is one of ours.
pub(crate) fn origin(token: &str) -> Option<Origin<'_>> {
    let unmarked = token.strip_prefix(MARKER).or_else(|| token.strip_prefix(FORMAT_1))?;
    let mut fields = unmarked.splitn(5, ':');
    let client = fields.next()?;
    let mut parts = fields.next()?.split(',');
    let serial = parts.next()?;
    // In format 1, a token that was made to queue has `+TTL` in the place of its time.
    let since = parts.next().filter(|since| !since.starts_with('+'));
    Some(Origin {
        client,
        serial: serial.parse().ok()?,
        is_kept: serial.starts_with('0'),
        since: since.and_then(|since| since.parse().ok()),
        label: parts.next(),
        process: fields.next()?.parse().ok()?,
        host: fields.next()?,
        function: fields.next()?,
    })
}

#[cfg(test)]
mod tests {
    use lockattr_tests::texts::{any_text, mutated, seeded};

    use super::*;

    #[test]
    fn a_minted_token_reads_back_and_no_other_text_parses_as_two_words() {
        seeded(2000, |random| {
            let (client, host) = (format!("{:032x}", random.u128(..)), any_text(random));
            let mint = Mint::new(Identity { client, process: 7, host, clock: || 5 });
            let label = label(any_text(random));
            let token = mint.token(&any_text(random), &label);
            assert_eq!(Token::parse(&token.text).map(|read| read.serial), Some(token.serial));
            let (kept, read) = (token.kept(), origin(&token.text).unwrap());
            assert_eq!((read.label().as_deref(), read.is_kept), (label.as_deref(), false));
            assert!(origin(&kept.text).is_some_and(|kept| kept.is_kept && kept.serial == 1));

            let later = mint.for_turn(&token, 2, "", &None);
            assert!(id(&later.text) == id(&token.text) && later.text != token.text);
            assert_eq!(origin(&later.text).unwrap().label(), None);

            if let Some(token) = Token::parse(&mutated(random, &token.text)) {
                assert!(!token.text.contains(|c: char| c.is_whitespace() || c.is_control()));
            }
        });
    }

    #[test]
    fn the_longest_token_is_within_the_bound_and_keeps_its_label() {
        let (client, host, clock) = ("f".repeat(32), "h: ".repeat(99), || u64::MAX);
        let mint = Mint::new(Identity { client, process: u32::MAX, host, clock });
        mint.next.store(u64::MAX - 1, Ordering::Relaxed);
        let label = ": ,".repeat(MAX_WHOLE_LABEL_BYTES / 3);
        let first = mint.token("", &None);
        let token =
            mint.for_turn(&first, u64::MAX, &"shop::".repeat(99), &Some(label.as_str().into()));
        assert!(
            token.text.len() <= MAX_BYTES && token.text.bytes().all(|byte| byte.is_ascii_graphic())
        );
        let origin = origin(&token.text).unwrap();
        assert_eq!((origin.label(), origin.process), (Some(label), u32::MAX));
        assert!(origin.function.ends_with("shop::"));
    }
}
