//! Refuses a URL that has brought a part of its env file along.
//!
//! Programs differ on whether they strip an env file's quotes and notes. What one leaves in a
//! prefix would give its process other keys than the rest of the fleet's.

const QUOTES: [char; 7] = ['"', '\'', '`', '“', '”', '‘', '’'];

/// The cause quotes nothing, since any part of the URL may be a password.
pub(super) fn check(url: &str) -> Result<(), &'static str> {
    let url = url.trim();
    let after_login = url.rsplit('@').next().unwrap_or(url);
    let prefixes = url.split(['?', '&']).skip(1).filter_map(|pair| pair.strip_prefix("prefix="));
    let mut prefixes = prefixes.map(|prefix| prefix.trim_end_matches("#insecure"));
    let is_stray = |c: char| c == '#' || c.is_whitespace() || QUOTES.contains(&c);
    if url.contains(['\n', '\r']) {
        Err(
            "the URL has a line break inside it, as from a password that was saved with one: remove it",
        )
    } else if url.starts_with(QUOTES) || url.ends_with(QUOTES) {
        Err(
            "the URL starts or ends with a quote: remove it, or percent-encode one that belongs there",
        )
    } else if after_login.split_whitespace().skip(1).any(|word| word.starts_with('#')) {
        Err("the URL is followed by a `#` comment: give that a line of its own")
    } else if prefixes.any(|prefix| prefix.contains(is_stray)) {
        Err(
            "the URL's `prefix` has a space, a quote or a `#` comment: remove it, or percent-encode one that belongs there",
        )
    } else {
        Ok(())
    }
}
