//! URLs as an env file leaves them.

use lockattr::{Client, ErrorKind};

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
    for url in [" redis://u:a #b'\"@h?prefix=a%20%23%22\r\n", "redis://:a%0A@h?prefix={shop}:"] {
        Client::open(url).unwrap();
    }
}
