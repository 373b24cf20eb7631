//! Keeps the expansion apart from the caller's names and lints.
//!
//! Spans hide our locals from the caller's, but not from its items: with `struct keys;` in scope,
//! `let keys` is a pattern. So locals also carry a prefix. And the expansion allows no rustc lint,
//! since the caller may have forbidden it.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::format_ident;
use syn::Ident;

/// `quote!` with the macro's own spans.
macro_rules! code {
    ($($tokens:tt)*) => { quote::quote_spanned!(proc_macro2::Span::mixed_site()=> $($tokens)*) };
}
pub(crate) use code;

pub(crate) fn local(name: &str) -> Ident {
    format_ident!("__lockattr_{name}", span = Span::mixed_site())
}

/// A local about which rustc's errors point to `at`.
pub(crate) fn local_at(name: &str, at: Span) -> Ident {
    format_ident!("__lockattr_{name}", span = Span::mixed_site().located_at(at))
}

pub(crate) fn mentions(tokens: TokenStream, word: &str) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(name) => name == word,
        TokenTree::Group(group) => mentions(group.stream(), word),
        // As a format string captures it.
        TokenTree::Literal(text) => {
            let text = text.to_string();
            text.contains(&format!("{{{word}}}")) || text.contains(&format!("{{{word}:"))
        }
        TokenTree::Punct(_) => false,
    })
}
