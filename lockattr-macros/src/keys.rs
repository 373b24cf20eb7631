//! The values of `key` and `keys`.

use proc_macro2::Span;
use quote::ToTokens;
use syn::parse::ParseStream;
use syn::punctuated::Punctuated;
use syn::{Error, Expr, LitStr, Result, Token, token};

use crate::syntax::{string, ungroup};

pub(crate) enum Source {
    Template(LitStr),
    /// An expression for one key.
    One(Expr),
    /// An expression for any number.
    Many(Expr),
}

impl Source {
    /// What events and metrics call it.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Template(template) => template.value(),
            Self::One(code) | Self::Many(code) => tidy(&code.to_token_stream().to_string()),
        }
    }
}

/// Code as printed has spaces that differ between compilers.
fn tidy(code: &str) -> String {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    code.split_whitespace().fold(String::new(), |text, piece| {
        let is_apart = text.ends_with(is_word) && piece.starts_with(is_word);
        text + if is_apart { " " } else { "" } + piece
    })
}

/// Reads `key`.
pub(crate) fn each(value: Expr) -> Result<Vec<Source>> {
    let values = match value {
        Expr::Array(list) if list.elems.is_empty() => {
            return Err(Error::new_spanned(list, "the list of keys is empty: add a template"));
        }
        Expr::Array(list) => list.elems.into_iter().map(ungroup).collect(),
        one => vec![one],
    };
    let source = |value: Expr| match (string(&value), string(&innermost(&value))) {
        (Some(template), _) => Ok(Source::Template(template)),
        (None, Some(text)) if text.value().contains('<') => Err(inside_an_expression(text.span())),
        _ => Ok(Source::One(value)),
    };
    values.into_iter().map(source).collect()
}

/// Reads `keys`.
pub(crate) fn list(value: Expr) -> Result<Source> {
    let items: Vec<Expr> = match innermost(&value) {
        Expr::Array(list) => list.elems.into_iter().collect(),
        Expr::Macro(call) if call.mac.path.is_ident("vec") => {
            let items = call.mac.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated);
            items.into_iter().flatten().collect()
        }
        one => vec![one],
    };
    match items.iter().find_map(|item| string(&innermost(item))) {
        Some(text) => Err(not_a_template(text.span())),
        None => Ok(Source::Many(value)),
    }
}

/// lock4j writes `keys = {"#a", "#b"}`.
pub(crate) fn refuse_lock4j(input: ParseStream) -> Result<()> {
    if !input.peek(token::Brace) {
        return Ok(());
    }
    let ahead = input.fork();
    let content;
    syn::braced!(content in ahead);
    content.parse::<LitStr>().map_or(Ok(()), |text| Err(not_a_template(text.span())))
}

pub(crate) fn inside_an_expression(at: Span) -> Error {
    Error::new(
        at,
        "inside an expression this is literal text, and no template: give `key` the string alone",
    )
}

fn not_a_template(at: Span) -> Error {
    Error::new(
        at,
        "a string in `keys` is literal text, and no template: use `key`, as in `key = [\"a:<x>\", \"b:<y>\"]`",
    )
}

/// The value inside any brackets and borrows, and ahead of any method calls.
fn innermost(value: &Expr) -> Expr {
    match value {
        Expr::Group(inner) => innermost(&inner.expr),
        Expr::Paren(inner) => innermost(&inner.expr),
        Expr::Reference(inner) => innermost(&inner.expr),
        Expr::MethodCall(call) => innermost(&call.receiver),
        other => other.clone(),
    }
}
