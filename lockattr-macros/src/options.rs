//! Parses the attribute's options, each on its own. `check` judges them together.

use std::time::Duration;

use proc_macro2::{Span, TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, ExprLit, Ident, Lit, LitStr, Path, Result, Token};

use crate::keys::{self, Source};
use crate::suggest;
use crate::syntax::{string, ungroup};
use crate::template::{self, Piece};

const NAMES: [&str; 25] = [
    "key",
    "keys",
    "ttl",
    "wait",
    "retry",
    "renew",
    "max_hold",
    "min_hold",
    "mode",
    "permits",
    "segments",
    "when",
    "client",
    "guard",
    "on_error",
    "on_lost",
    "on_cancel",
    "cooldown",
    "lock_delay",
    "blocking",
    "reentrant",
    "release",
    "order",
    "label",
    "crate",
];

/// What lock4j, `ShedLock` and Redisson call our options, in lower case without underscores.
const SYNONYMS: [(&str, &str); 11] = [
    ("name", "key"),
    ("expire", "ttl"),
    ("lease", "ttl"),
    ("leasetime", "ttl"),
    ("timeout", "wait"),
    ("waittime", "wait"),
    ("acquiretimeout", "wait"),
    ("watchdog", "renew"),
    ("condition", "when"),
    ("lockatmostfor", "max_hold"),
    ("lockatleastfor", "min_hold"),
];

#[derive(Default)]
pub(crate) struct Options {
    /// The option names as written, in order.
    pub(crate) given: Vec<Ident>,
    pub(crate) keys: Vec<Source>,
    pub(crate) ttl: Option<Time>,
    pub(crate) wait: Option<Time>,
    pub(crate) wait_forever: bool,
    pub(crate) retry: Option<Time>,
    pub(crate) max_hold: Option<Time>,
    pub(crate) min_hold: Option<Time>,
    pub(crate) cooldown: Option<Time>,
    pub(crate) lock_delay: Option<Time>,
    pub(crate) renew: Option<Expr>,
    pub(crate) reentrant: Option<bool>,
    pub(crate) read: bool,
    pub(crate) batched: bool,
    pub(crate) permits: Option<Expr>,
    pub(crate) segments: Option<Expr>,
    pub(crate) label: Option<Expr>,
    pub(crate) when: Option<Expr>,
    pub(crate) client: Option<Expr>,
    pub(crate) guard: Option<Ident>,
    pub(crate) on_error: Option<Expr>,
    pub(crate) finish_on_loss: bool,
    pub(crate) keep_on_loss: bool,
    pub(crate) finish_on_cancel: bool,
    pub(crate) blocking: bool,
    pub(crate) release_in_background: bool,
    pub(crate) library: Option<Path>,
}

pub(crate) enum Time {
    Known(Duration, Span),
    Computed(Box<Expr>),
}

impl Parse for Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut options = Self::default();
        while !input.is_empty() {
            let name = input.call(Ident::parse_any).map_err(|error| {
                Error::new(error.span(), "expected an option, such as `key = \"stock:<sku>\"`")
            })?;
            if !NAMES.iter().any(|known| name == known) {
                return Err(unknown(&name));
            }
            if options.given.contains(&name) {
                let hint = if name == "key" {
                    "list several as `key = [\"a\", \"b\"]`"
                } else {
                    "remove one"
                };
                return Err(Error::new(name.span(), format!("`{name}` is given twice: {hint}")));
            }
            if input.parse::<Option<Token![=]>>()?.is_none() || input.is_empty() {
                return Err(Error::new(
                    name.span(),
                    format!("`{name}` needs a value: write `{name} = ...`"),
                ));
            }
            options.set(&name, input)?;
            options.given.push(name);
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(options)
    }
}

impl Options {
    fn set(&mut self, name: &Ident, input: ParseStream) -> Result<()> {
        if name == "crate" {
            let quoted = input.parse::<Option<LitStr>>()?;
            self.library = Some(quoted.map_or_else(|| input.parse(), |path| path.parse())?);
            return Ok(());
        }
        if name == "keys" {
            keys::refuse_lock4j(input)?;
        }
        let value = ungroup(input.parse()?);
        match name.to_string().as_str() {
            "key" => self.keys.extend(keys::each(value)?),
            "keys" => self.keys.push(keys::list(value)?),
            "ttl" => self.ttl = Some(time(name, value)?),
            "wait" if string(&value).is_some_and(|text| is_forever(&text)) => {
                self.wait_forever = true
            }
            "wait" => self.wait = Some(time(name, value)?),
            "retry" => self.retry = Some(time(name, value)?),
            "max_hold" => self.max_hold = Some(time(name, value)?),
            "min_hold" => self.min_hold = Some(time(name, value)?),
            "cooldown" => self.cooldown = Some(time(name, value)?),
            "lock_delay" => self.lock_delay = Some(time(name, value)?),
            "on_cancel" => self.finish_on_cancel = choice(name, &value, "stop", "finish")?,
            "blocking" => self.blocking = flag(name, &value)?,
            "reentrant" => self.reentrant = Some(flag(name, &value)?),
            "mode" => self.read = choice(name, &value, "write", "read")?,
            "order" => self.batched = choice(name, &value, "arrival", "batched")?,
            "on_lost" => {
                let chosen = one_of(name, &value, &["cancel", "finish", "keep"])?;
                (self.finish_on_loss, self.keep_on_loss) = (chosen == 1, chosen == 2);
            }
            "release" => self.release_in_background = choice(name, &value, "await", "background")?,
            "renew" => self.renew = Some(code(value, "renew = false")?),
            "permits" => self.permits = Some(code(value, "permits = 3")?),
            "segments" => self.segments = Some(code(value, "segments = 0..5")?),
            "label" => self.label = Some(label(value)?),
            "when" => self.when = Some(code(value, "when = qty > 0")?),
            "client" => self.client = Some(code(value, "client = self.locks")?),
            "on_error" => self.on_error = Some(code(value, "on_error = |error| None")?),
            _ => self.guard = Some(binding(&value)?),
        }
        Ok(())
    }

    /// The option's name where it was written, if it was.
    pub(crate) fn named(&self, name: &str) -> Option<&Ident> {
        self.given.iter().find(|given| *given == name)
    }
}

/// The name after `guard =`, from options that may not parse.
pub(crate) fn guard_name(options: TokenStream) -> Option<Ident> {
    let tokens: Vec<_> = options.into_iter().collect();
    tokens.windows(3).find_map(|window| match window {
        [TokenTree::Ident(option), TokenTree::Punct(equals), value]
            if option == "guard" && equals.as_char() == '=' =>
        {
            let value = TokenStream::from(value.clone());
            let quoted = || syn::parse2::<LitStr>(value.clone())?.parse();
            syn::parse2(value.clone()).or_else(|_| quoted()).ok()
        }
        _ => None,
    })
}

fn unknown(name: &Ident) -> Error {
    let written = name.to_string();
    let folded = written.to_lowercase().replace('_', "");
    let synonym = SYNONYMS.iter().find(|(theirs, _)| *theirs == folded).map(|(_, ours)| *ours);
    let help = match synonym.or_else(|| suggest::nearest(&written, NAMES)) {
        Some(ours) => format!("did you mean `{ours}`?"),
        None => format!("the options are {}", suggest::list(NAMES)),
    };
    Error::new(name.span(), format!("unknown option `{name}`; {help}"))
}

fn is_forever(text: &LitStr) -> bool {
    text.value().trim().eq_ignore_ascii_case("forever")
}

fn time(name: &Ident, value: Expr) -> Result<Time> {
    let (text, span) = match &value {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) if is_forever(text) => {
            let message = format!(
                "only `wait` can be \"forever\": give `{name}` a duration, such as \"30s\""
            );
            return Err(Error::new(text.span(), message));
        }
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => (text.value(), text.span()),
        Expr::Lit(_) | Expr::Unary(syn::ExprUnary { op: syn::UnOp::Neg(_), .. }) => {
            let number = match &value {
                Expr::Lit(ExprLit { lit: Lit::Int(number), .. }) => number.base10_digits(),
                _ => "10",
            };
            let message = format!(
                "`{name}` needs a unit, in quotes: write \"{number}s\" or \"{number}ms\", or give a `Duration`; {}",
                lockattr_duration::UNIT_NAMES
            );
            return Err(Error::new_spanned(value, message));
        }
        _ => return Ok(Time::Computed(Box::new(value))),
    };
    lockattr_duration::parse(&text)
        .map(|duration| Time::Known(duration, span))
        .map_err(|cause| Error::new(span, format!("`{name}` is not a duration: {cause}")))
}

/// True for `other`, false for `default`.
fn choice(name: &Ident, value: &Expr, default: &str, other: &str) -> Result<bool> {
    one_of(name, value, &[default, other]).map(|chosen| chosen == 1)
}

/// The first choice is the default.
fn one_of(name: &Ident, value: &Expr, choices: &[&str]) -> Result<usize> {
    let text = string(value).map(|text| text.value());
    choices.iter().position(|choice| Some(*choice) == text.as_deref()).ok_or_else(|| {
        let others = choices[1..].join("\" or \"");
        Error::new_spanned(
            value,
            format!("`{name}` is \"{}\" (the default) or \"{others}\"", choices[0]),
        )
    })
}

fn flag(name: &Ident, value: &Expr) -> Result<bool> {
    match value {
        Expr::Lit(ExprLit { lit: Lit::Bool(flag), .. }) => Ok(flag.value),
        _ => {
            Err(Error::new_spanned(value, format!("`{name}` is `true` or `false`, without quotes")))
        }
    }
}

fn code(value: Expr, example: &str) -> Result<Expr> {
    match string(&value) {
        Some(text) => Err(Error::new(
            text.span(),
            format!("expected Rust code, not a string, as in `{example}`"),
        )),
        None => Ok(value),
    }
}

fn label(value: Expr) -> Result<Expr> {
    let is_template = |text: &LitStr| {
        template::parse(&text.value())
            .is_ok_and(|pieces| pieces.iter().any(|piece| matches!(piece, Piece::Value(_))))
    };
    match string(&value).filter(is_template) {
        Some(text) => Err(Error::new(
            text.span(),
            "a `label` is no template: write an expression, as in `label = request.id`",
        )),
        None => Ok(value),
    }
}

fn binding(value: &Expr) -> Result<Ident> {
    syn::parse2(quote::ToTokens::to_token_stream(value)).map_err(|_| {
        Error::new_spanned(value, "`guard` takes a name for the lease, as in `guard = lock`")
    })
}
