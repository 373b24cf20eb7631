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

#[cfg(test)]
mod tests {
    use crate::{Client, ErrorKind};

    #[test]
    fn what_an_env_file_leaves_in_a_url_is_named() {
        for (url, cause) in [
            ("$://u:s3cret@h/0?prefix=shop: # a note", "comment"),
            ("$://u:s3cret@h/0?prefix=shop:\t#note", "comment"),
            ("$://u:s3cret@h/0?prefix=shop:#note", "comment"),
            ("$://u:s3cret@h/0?prefix=shop: # ask ops@shop", "comment"),
            ("$://u:s3cret@h/0 # a note", "comment"),
            ("$://u:s3cret@h/0?prefix=shop:\"", "quote"),
            ("$://u:s3cret@h/0?prefix='shop:'&io_timeout=1", "quote"),
            ("$://u:s3cret@h/0?prefix= shop:", "space"),
            ("\"$://u:s3cret@h/0?prefix=shop:\"", "quote"),
            ("'$://u:s3cret@h/0'\n", "quote"),
            ("$://u:s3cret\n@h/0", "line break"),
            ("$://u:s3cret\r\n@h/0", "line break"),
        ] {
            let urls = ["redis", "postgres"].map(|scheme| url.replace('$', scheme));
            let quorum = Client::quorum(["redis://a", "redis://b", &urls[0]]);
            for error in
                [Client::open(&urls[0]), Client::open(&urls[1]), quorum].map(Result::unwrap_err)
            {
                let text = format!("{error:?}");
                assert_eq!(error.kind(), ErrorKind::Config);
                assert!(text.contains(cause) && !text.contains("s3cret"), "{url}: {text}");
            }
        }
        let error = Client::builder("redis://h").credentials("u", "s3cret\n").build().unwrap_err();
        assert!(error.to_string().contains("line break"));
    }

    #[test]
    fn the_same_characters_pass_in_a_password_or_percent_encoded() {
        for url in [" redis://u:a #b'\"@h?prefix=a%20%23%22\r\n", "redis://:a%0A@h?prefix={shop}:"]
        {
            Client::open(url).unwrap();
        }
    }
}
