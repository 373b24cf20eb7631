//! Writes the locked function.
//!
//! ```text
//! async fn f(sku: &str) -> R { BODY }
//!
//! async fn f(sku: &str) -> R {
//!     let entering = enter(Some(lock(&SITE, client, keys).ttl(..)));
//!     let outcome = match entering.await {
//!         Ok(mut entry) => entry.run(pin!(Some(async move { BODY }))).await,
//!         Err(error) => Outcome::Failed(error),
//!     };
//!     outcome.into_result()
//! }
//! ```

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Error, FnArg, Ident, Pat, Signature, parse_quote};

use crate::check::Key;
use crate::function::{Binding, Function, parameter_bindings};
use crate::options::{Options, Time};
use crate::template::{Piece, Step};

/// `quote!` with hygienic locals.
macro_rules! code {
    ($($tokens:tt)*) => { quote_spanned!(Span::mixed_site()=> $($tokens)*) };
}

pub(crate) fn locked(options: &Options, keys: &[Key], function: &Function) -> TokenStream {
    let mut signature = function.signature.clone();
    let Some(boxed) = &function.boxed else {
        name_wildcards(&mut signature);
        let body = call(options, keys, function, &captures(options, &signature), &function.body);
        return item(function, &signature, &body);
    };
    let (before, pin, patterns) = (&boxed.before, &boxed.pin, &boxed.patterns);
    let call = call(options, keys, function, &TokenStream::new(), &boxed.body);
    // A boxed future learns its output too late for `?` in the body, unless it is told.
    let hint = function.output().filter(|output| !mentions(output.to_token_stream(), "impl")).map(|output| {
        code!(if let ::core::option::Option::Some(value) = ::core::option::Option::None::<#output> { return value; })
    });
    let body =
        code!(#(#before)* #pin(async move { #hint #(#[allow(unused_mut)] #patterns)* #call }));
    item(function, &signature, &body)
}

/// The error, and the function without its lock, so that editors and callers still see it.
pub(crate) fn rejected(error: Error, guard: Option<Ident>, function: &Function) -> TokenStream {
    let bindings = function.bindings();
    let guard = guard.filter(|guard| bindings.iter().all(|binding| binding.name != *guard));
    let guard = guard.map(|guard| code!(let #guard: &::lockattr::Lease = loop {};));
    let (error, body) = (error.into_compile_error(), &function.body);
    let function = item(function, &function.signature, &code!(#guard { #body }));
    // A parameter that only the key uses would otherwise add a warning to the error.
    quote!(#error #[allow(unused_variables, unreachable_code)] #function)
}

fn item(function: &Function, signature: &Signature, body: &TokenStream) -> TokenStream {
    let Function { attributes, visibility, braces, .. } = function;
    let mut tokens = quote!(#(#attributes)* #visibility #signature);
    braces.surround(&mut tokens, |tokens| body.to_tokens(tokens));
    tokens
}

/// A `_` parameter cannot be captured, and would drop out of turn.
fn name_wildcards(signature: &mut Signature) {
    for (index, parameter) in signature.inputs.iter_mut().enumerate() {
        if let FnArg::Typed(typed) = parameter
            && let Pat::Wild(_) = *typed.pat
        {
            let name = format_ident!("_unnamed{index}", span = Span::mixed_site());
            *typed.pat = parse_quote!(#name);
        }
    }
}

/// Moves every parameter into the body, so that it drops before the release. Captures drop in the
/// order of their first mention, and parameters last first. What `on_error` names stays outside.
fn captures(options: &Options, signature: &Signature) -> TokenStream {
    let handler = options.on_error.to_token_stream();
    parameter_bindings(signature)
        .into_iter()
        .rev()
        .filter(|binding| !mentions(handler.clone(), &binding.name.to_string()))
        .map(|Binding { name, cfg }| code!(#(#cfg)* #[allow(clippy::used_underscore_binding)] let _ = &#name;))
        .collect()
}

fn mentions(tokens: TokenStream, word: &str) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(name) => name == word,
        TokenTree::Group(group) => mentions(group.stream(), word),
        _ => false,
    })
}

fn call(
    options: &Options,
    keys: &[Key],
    function: &Function,
    captures: &TokenStream,
    body: &TokenStream,
) -> TokenStream {
    let library = options.library.clone().unwrap_or_else(|| parse_quote!(::lockattr));
    let private = code!(#library::__private);
    let lock = lock(options, keys, function, &private);
    let wanted = match &options.when {
        Some(when) => code!({
            let wanted: bool = #when;
            if wanted { ::core::option::Option::Some(#lock) } else { ::core::option::Option::None }
        }),
        None => code!(::core::option::Option::Some(#lock)),
    };
    let (enter, lease, guard) = match &options.guard {
        Some(guard) => (
            code!(#private::enter_with_lease(#lock)),
            code!((mut entry, lease)),
            code!(let #guard: &#library::Lease = &lease;),
        ),
        None => (code!(#private::enter(#wanted)), code!(mut entry), code!()),
    };
    let finish = finish(options, function, &private);
    // The two returns that never happen give the body the function's return type before rustc
    // reads it, so that `?` and coercions work as they do without the attribute.
    code! {
        let returns = #private::Returns::new();
        if let ::core::option::Option::Some(value) = returns.never() { return value; }
        let entering = #enter;
        let outcome = match entering.await {
            ::core::result::Result::Ok(#lease) => {
                let body = ::core::option::Option::Some(async move {
                    if let ::core::option::Option::Some(value) = returns.never() { return value; }
                    #captures
                    #guard
                    { #body }
                });
                entry.run(::core::pin::pin!(body)).await
            }
            ::core::result::Result::Err(error) => #private::Outcome::Failed(error),
        };
        #finish
    }
}

fn finish(options: &Options, function: &Function, private: &TokenStream) -> TokenStream {
    if let Some(handler) = &options.on_error {
        return code! {
            #[allow(unused_imports)]
            use #private::NotResult as _;
            #private::handle(outcome, |value| #private::Peek(value).is_error(), #handler)
        };
    }
    // An unsuitable return type is reported at the return type.
    let at = function.output().map_or_else(|| function.signature.ident.span(), Spanned::span);
    let outcome = Ident::new("outcome", Span::mixed_site().located_at(at));
    code!(#private::into_result(#outcome))
}

fn lock(
    options: &Options,
    keys: &[Key],
    function: &Function,
    private: &TokenStream,
) -> TokenStream {
    let name = function.signature.ident.unraw().to_string();
    let templates: Vec<_> = options.keys.iter().map(syn::LitStr::value).collect();
    let template = templates.join(",");
    let client = options.client.as_ref().map_or_else(
        || code!(::core::option::Option::None),
        |client| code!(::core::option::Option::Some(&(#client))),
    );
    let pushes = keys.iter().map(|key| push_keys(key, private));

    let mut setters = TokenStream::new();
    let mut set = |name: &str, argument: Option<TokenStream>| {
        let name = Ident::new(name, Span::mixed_site());
        setters.extend(argument.map(|argument| code!(.#name(#argument))));
    };
    let expression = |value: &Option<syn::Expr>| value.as_ref().map(ToTokens::to_token_stream);
    set("ttl", options.ttl.as_ref().map(time));
    set("wait", options.wait.as_ref().map(time));
    set("retry", options.retry.as_ref().map(time));
    set("max_hold", options.max_hold.as_ref().map(time));
    set("min_hold", options.min_hold.as_ref().map(time));
    set("renew", expression(&options.renew));
    set("permits", expression(&options.permits));
    set("segments", expression(&options.segments));
    set("wait_forever", options.wait_forever.then(TokenStream::new));
    set("read", options.read.then(TokenStream::new));
    set("finish_on_loss", options.finish_on_loss.then(TokenStream::new));
    set("release_in_background", options.release_in_background.then(TokenStream::new));

    code! {
        #private::lock(
            &#private::Site {
                function: ::core::concat!(::core::module_path!(), "::", #name),
                template: #template,
            },
            #client,
            { let mut keys = #private::Keys::new(); #(#pushes)* keys },
        ) #setters
    }
}

fn time(time: &Time) -> TokenStream {
    match time {
        Time::Known(duration, _) => {
            let (seconds, nanoseconds) = (duration.as_secs(), duration.subsec_nanos());
            code!(::core::time::Duration::new(#seconds, #nanoseconds))
        }
        Time::Computed(expression) => expression.to_token_stream(),
    }
}

/// `"s:<items[].sku>"` becomes `for item1 in items.iter() { keys.push(&[&"s:", &item1.sku]); }`.
fn push_keys(key: &Key, private: &TokenStream) -> TokenStream {
    // rustc's own errors, such as an unknown field, point at the template.
    let at = Span::mixed_site().located_at(key.span);
    let values = key.pieces.iter().map(|piece| match piece {
        Piece::Text(text) => text.to_token_stream(),
        Piece::Value(placeholder) => access(key.parameter(placeholder), &placeholder.steps, at),
    });
    let values: Vec<_> = values.map(|value| quote_spanned!(at=> &#value)).collect();
    let mut tokens = code!(#private::Keys::push(&mut keys, &[#(#values),*]););
    if let Some(deepest) = key.deepest() {
        let loops = deepest.loops().iter().enumerate().filter(|(_, step)| **step == Step::Each);
        for (index, _) in loops.rev() {
            let root = key.parameter(deepest);
            let list = access(root, &deepest.steps[..index], at);
            let item = access(root, &deepest.steps[..=index], at);
            tokens = quote_spanned!(at=> for #item in #list.iter() { #tokens });
        }
    }
    tokens
}

fn access(root: Option<&Ident>, steps: &[Step], at: Span) -> TokenStream {
    let root = root.map(|root| {
        let mut root = root.clone();
        root.set_span(root.span().located_at(at));
        root
    });
    steps.iter().enumerate().fold(root.to_token_stream(), |base, (position, step)| match step {
        Step::Each => format_ident!("item{position}", span = at).into_token_stream(),
        Step::Field(name) => {
            let name = Ident::new_raw(name, at);
            quote_spanned!(at=> #base.#name)
        }
        Step::Method(name) => {
            let name = Ident::new_raw(name, at);
            quote_spanned!(at=> #base.#name())
        }
        Step::Index(index) => {
            let mut index = proc_macro2::Literal::usize_unsuffixed(*index);
            index.set_span(at);
            quote_spanned!(at=> #base.#index)
        }
    })
}
