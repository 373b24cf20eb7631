//! Judges the options together and against the function, and resolves the key templates.

use std::time::Duration;

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::{
    Error, Expr, ExprLit, FnArg, GenericArgument, Ident, Lit, LitStr, PathArguments, Result, Type,
};

use crate::function::{Function, type_of};
use crate::keys::Source;
use crate::options::{Options, Time};
use crate::template::{self, Piece, Placeholder};
use crate::{escape, fixed_text, suggest};

// The library checks the same limits, for values that are known only at run time.
const MIN_TTL: Duration = Duration::from_millis(10);
const MAX_TTL: Duration = Duration::from_secs(30 * 86_400);
const MAX_KEY_BYTES: usize = 4096;

/// A template whose placeholders all name one of `parameters`.
pub(crate) struct Key {
    pub(crate) pieces: Vec<Piece>,
    pub(crate) span: Span,
    parameters: Vec<Ident>,
}

impl Key {
    pub(crate) fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Value(placeholder) => Some(placeholder),
            Piece::Text(_) => None,
        })
    }

    pub(crate) fn parameter(&self, placeholder: &Placeholder) -> Option<&Ident> {
        self.parameters.iter().find(|name| name.unraw() == placeholder.root)
    }

    /// The placeholder with the most `[]`, whose loops serve the others.
    pub(crate) fn deepest(&self) -> Option<&Placeholder> {
        self.placeholders().filter(|p| !p.loops().is_empty()).max_by_key(|p| p.loops().len())
    }
}

pub(crate) fn check(options: &Options, function: &Function) -> Result<Vec<Key>> {
    shape(options, function)?;
    escape::check(options, function)?;
    if options.keys.is_empty() {
        let message = "`key` is required, as in `#[distributed_lock(key = \"stock:<sku>\")]`";
        return Err(Error::new(Span::call_site(), message));
    }
    let parameters: Vec<Ident> = function.bindings().into_iter().map(|b| b.name).collect();
    if let Some(guard) = options.guard.as_ref().filter(|guard| parameters.contains(guard)) {
        let message =
            format!("`{guard}` is already a parameter: choose another name for the guard");
        return Err(Error::new(guard.span(), message));
    }
    let keys = options.keys.iter().filter_map(|source| match source {
        Source::Template(literal) => Some(key(literal, &parameters)),
        Source::One(_) | Source::Many(_) => None,
    });
    let keys = keys.collect::<Result<Vec<_>>>()?;
    fixed_text::check(options, function)?;
    ranges(options)?;
    combinations(options, &keys)?;
    Ok(keys)
}

/// Whether the function is of the kind that the options need.
fn shape(options: &Options, function: &Function) -> Result<()> {
    let signature = &function.signature;
    let is_async = signature.asyncness.is_some() || function.boxed.is_some();
    if !is_async && !options.blocking {
        let message = if function.starts_a_runtime() {
            "`#[distributed_lock]` must come before `#[tokio::main]` or `#[tokio::test]`: move it up"
        } else {
            "`#[distributed_lock]` needs an `async fn`: add `async`, or `blocking = true` to block the thread"
        };
        return Err(Error::new(signature.fn_token.span, message));
    }
    if let Some(blocking) = options.named("blocking").filter(|_| is_async && options.blocking) {
        let message = "`blocking = true` is for a plain `fn`, and this one is async: remove it";
        return Err(Error::new(blocking.span(), message));
    }
    let borrows = |parameter: &&FnArg| is_borrowed(&type_of(parameter));
    match signature.inputs.iter().find(borrows).filter(|_| options.finish_on_cancel && is_async) {
        Some(parameter) => Err(Error::new_spanned(
            parameter,
            "`on_cancel = \"finish\"` needs `Send + 'static` parameters, because the body can outlive its \
             caller: take an owned value, such as a `String`, an `Arc` or `self: Arc<Self>`",
        )),
        None => Ok(()),
    }
}

/// As far as its spelling shows. rustc finds the rest.
fn is_borrowed(written: &Type) -> bool {
    match written {
        Type::Reference(to) => to.lifetime.as_ref().is_none_or(|life| life.ident != "static"),
        Type::Group(inner) => is_borrowed(&inner.elem),
        Type::Array(array) => is_borrowed(&array.elem),
        Type::Tuple(tuple) => tuple.elems.iter().any(is_borrowed),
        Type::Path(path) => path.path.segments.iter().any(|segment| {
            let PathArguments::AngleBracketed(list) = &segment.arguments else { return false };
            list.args.iter().any(|argument| match argument {
                GenericArgument::Lifetime(life) => life.ident != "static",
                GenericArgument::Type(inner) => is_borrowed(inner),
                _ => false,
            })
        }),
        _ => false,
    }
}

fn key(literal: &LitStr, parameters: &[Ident]) -> Result<Key> {
    let fail = |message: String| Error::new(literal.span(), message);
    let pieces = template::parse(&literal.value()).map_err(fail)?;
    let key = Key { pieces, span: literal.span(), parameters: parameters.to_vec() };
    let names: Vec<String> = parameters.iter().map(|name| name.unraw().to_string()).collect();
    let texts = || {
        key.pieces.iter().filter_map(|piece| match piece {
            Piece::Text(text) => Some(text),
            Piece::Value(_) => None,
        })
    };

    if key.pieces.is_empty() {
        return Err(fail("the key is empty: write a template, such as \"stock:<sku>\"".into()));
    }
    if texts().map(String::len).sum::<usize>() > MAX_KEY_BYTES {
        return Err(fail("the key is over 4 KiB: shorten it".into()));
    }
    if let Some(stray) = key.placeholders().find(|p| key.parameter(p).is_none()) {
        return Err(fail(unknown_parameter(stray, &names)));
    }
    let first_argument = usize::from(names.first().is_some_and(|name| name == "self"));
    for (position, name) in names.iter().enumerate() {
        if key.placeholders().any(|placeholder| placeholder.root == *name) {
            continue;
        }
        for spelling in spellings(name, position.checked_sub(first_argument)) {
            // `{p0}` is as likely a hash tag.
            let is_numbered =
                !name.replace('_', "").eq_ignore_ascii_case(&spelling.replace('_', ""));
            let mention = texts().find_map(|text| template::foreign_mention(text, &spelling));
            if let Some((written, path)) =
                mention.filter(|(written, _)| !is_numbered || written.starts_with('#'))
            {
                let path = path.replacen(&spelling, name, 1);
                return Err(fail(format!(
                    "`{written}` is literal text here, so every `{name}` would share one lock: write `<{path}>`"
                )));
            }
        }
    }
    if let Some(deepest) = key.deepest() {
        let follows =
            |p: &&Placeholder| p.root == deepest.root && deepest.loops().starts_with(p.loops());
        if let Some(other) = key.placeholders().find(|p| !p.loops().is_empty() && !follows(p)) {
            return Err(fail(format!(
                "`<{}>` and `<{}>` run over different lists, which could mean pairs or every \
                 combination: use one list in each template",
                other.source, deepest.source
            )));
        }
    }
    Ok(key)
}

/// A parameter as Rust names it, as Java would, and as Spring numbers it.
fn spellings(name: &str, position: Option<usize>) -> Vec<String> {
    let mut words = name.split('_');
    let mut camel = words.next().filter(|word| !word.is_empty()).unwrap_or(name).to_owned();
    for word in words {
        let mut letters = word.chars();
        camel.extend(
            letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters),
        );
    }
    let numbered =
        position.into_iter().flat_map(|position| [format!("p{position}"), format!("a{position}")]);
    [name.to_owned(), camel].into_iter().chain(numbered).collect()
}

fn unknown_parameter(placeholder: &Placeholder, names: &[String]) -> String {
    let Placeholder { source, root, .. } = placeholder;
    let names = || names.iter().map(String::as_str).filter(|name| !name.starts_with("__arg"));
    let known = match suggest::list(names()) {
        list if list.is_empty() => "the function has none".into(),
        list => format!("the parameters are {list}"),
    };
    let guess = suggest::nearest(root, names())
        .map(|name| format!("; did you mean `<{}>`?", source.replacen(root, name, 1)));
    format!("`<{source}>` names no parameter: {known}{}", guess.unwrap_or_default())
}

fn ranges(options: &Options) -> Result<()> {
    let known = |time: &Option<Time>| match time {
        Some(Time::Known(duration, span)) => Some((*duration, *span)),
        _ => None,
    };
    let tick = Duration::from_millis(1);
    for (time, allowed, message) in [
        (&options.ttl, MIN_TTL..=MAX_TTL, "`ttl` must be from 10 ms to 30 days"),
        (&options.retry, tick..=Duration::MAX, "`retry` must be at least 1 ms"),
        (&options.max_hold, tick..=Duration::MAX, "`max_hold` must be at least 1 ms"),
        (&options.min_hold, Duration::ZERO..=MAX_TTL, "`min_hold` must be at most 30 days"),
        (&options.cooldown, Duration::ZERO..=MAX_TTL, "`cooldown` must be at most 30 days"),
        (&options.lock_delay, Duration::ZERO..=MAX_TTL, "`lock_delay` must be at most 30 days"),
    ] {
        if let Some((_, span)) = known(time).filter(|(duration, _)| !allowed.contains(duration)) {
            return Err(Error::new(span, message));
        }
    }
    if let (Some((min, span)), Some((max, _))) =
        (known(&options.min_hold), known(&options.max_hold))
        && min > max
    {
        return Err(Error::new(
            span,
            "`min_hold` is longer than `max_hold`: shorten it, or raise `max_hold`",
        ));
    }
    if let Some(Expr::Lit(ExprLit { lit: Lit::Int(permits), .. })) = &options.permits
        && permits.base10_digits() == "0"
    {
        return Err(Error::new(permits.span(), "`permits` must be at least 1"));
    }
    if let Some(Expr::Lit(ExprLit { lit: Lit::Int(count), .. })) = &options.segments {
        let message = format!("`segments` lists the segments: write `segments = 0..{count}`");
        return Err(Error::new(count.span(), message));
    }
    Ok(())
}

fn combinations(options: &Options, keys: &[Key]) -> Result<()> {
    let (permits, segments) = (options.permits.is_some(), options.segments.is_some());
    let has_list = options.named("keys").is_some();
    let stops_on_loss = !options.finish_on_loss && !options.keep_on_loss;
    let several_keys =
        options.keys.len() > 1 || has_list || keys.iter().any(|key| key.deepest().is_some());
    for (clash, at, other, reason) in [
        (options.named("key").is_some(), "keys", "`key`", "each names all the keys"),
        (options.blocking, "on_cancel", "`blocking`", "nothing can cancel a plain `fn`"),
        (
            options.blocking && stops_on_loss,
            "on_lost",
            "`blocking`",
            "nothing can stop a plain `fn`",
        ),
        (permits && options.read, "permits", "`mode = \"read\"`", "readers have no limit"),
        (segments && options.read, "segments", "`mode = \"read\"`", "a segment has one holder"),
        (segments && permits, "segments", "`permits`", "a segment has one holder"),
        (segments && several_keys, "segments", "several keys", "segments split one key"),
        (
            options.when.is_some() && options.guard.is_some(),
            "guard",
            "`when`",
            "there may be no lease to bind",
        ),
    ] {
        if let Some(name) = options.named(at).filter(|_| clash) {
            let message =
                format!("`{at}` cannot be combined with {other}, because {reason}: remove one");
            return Err(Error::new(name.span(), message));
        }
    }
    Ok(())
}
