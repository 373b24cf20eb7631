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

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Error, Ident, Signature, parse_quote};

use crate::check::Key;
use crate::function::{Binding, Function, pattern_bindings};
use crate::hygiene::{code, local, local_at, mentions};
use crate::options::{Options, Time};
use crate::parameters::Parameters;
use crate::template::{Piece, Step};

pub(crate) fn locked(options: &Options, keys: &[Key], function: &Function) -> TokenStream {
    let Some(boxed) = &function.boxed else {
        let parameters = Parameters::moved(options, function);
        let body = call(options, keys, function, &parameters, &function.body);
        return item(function, &parameters.signature, &body);
    };
    let (before, pin, patterns) = (&boxed.before, &boxed.pin, &boxed.patterns);
    let call = call(options, keys, function, &Parameters::untouched(function), &boxed.body);
    let bindings = patterns.iter().flat_map(|local| pattern_bindings(&local.pat, &local.attrs));
    let writes = bindings.filter_map(|binding| Binding::touch(&binding));
    // A boxed future learns its output too late for `?` in the body, unless it is told.
    let value = local("value");
    let hint = function.output().filter(|output| !mentions(output.to_token_stream(), "impl")).map(|output| {
        code!(if let ::core::option::Option::Some(#value) = ::core::option::Option::None::<#output> { return #value; })
    });
    let body = code!(#(#before)* #pin(async move { #hint #(#patterns)* #(#writes)* #call }));
    item(function, &function.signature, &body)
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

fn call(
    options: &Options,
    keys: &[Key],
    function: &Function,
    parameters: &Parameters,
    body: &TokenStream,
) -> TokenStream {
    let [returns, value, entering, outcome, entry, lease, error, future, is_wanted] =
        ["returns", "value", "entering", "outcome", "entry", "lease", "error", "body", "is_wanted"]
            .map(local);
    let library = options.library.clone().unwrap_or_else(|| parse_quote!(::lockattr));
    let private = code!(#library::__private);
    let lock = lock(options, keys, function, &private);
    let wanted = parameters.evaluate(match &options.when {
        Some(when) => code!({
            let #is_wanted: ::core::primitive::bool = #when;
            if #is_wanted { ::core::option::Option::Some(#lock) } else { ::core::option::Option::None }
        }),
        None => code!(::core::option::Option::Some(#lock)),
    });
    let (enter, entered, guard) = match &options.guard {
        Some(guard) => (
            code!(#private::enter_with_lease(#wanted)),
            code!((mut #entry, #lease)),
            code!(let #guard: &#library::Lease = &#lease;),
        ),
        None => (code!(#private::enter(#wanted)), code!(mut #entry), code!()),
    };
    let Parameters { outside, inside, .. } = parameters;
    let finish = finish(options, function, &private);
    // This return never happens. It gives the body the function's return type before rustc reads
    // it, so that `?` and coercions work as they do without the attribute.
    let hint =
        code!(if let ::core::option::Option::Some(#value) = #returns.never() { return #value; });
    code! {
        let #returns = #private::Returns::new();
        #hint
        #outside
        let #entering = #enter;
        let #outcome = match #entering.await {
            ::core::result::Result::Ok(#entered) => {
                let #future = ::core::option::Option::Some(async move {
                    #hint
                    #inside
                    #guard
                    { #body }
                });
                #private::Entry::run(&mut #entry, ::core::pin::pin!(#future)).await
            }
            ::core::result::Result::Err(#error) => #private::Outcome::Failed(#error),
        };
        #finish
    }
}

fn finish(options: &Options, function: &Function, private: &TokenStream) -> TokenStream {
    if let Some(handler) = &options.on_error {
        let [outcome, value] = ["outcome", "value"].map(local);
        return code! {
            #private::handle(#outcome, |#value| #private::Peek(#value).__lockattr_is_error(), #handler)
        };
    }
    // An unsuitable return type is reported at the return type.
    let at = function.output().map_or_else(|| function.signature.ident.span(), Spanned::span);
    let outcome = local_at("outcome", at);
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
    let list = local("keys");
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
    set("batched", options.batched.then(TokenStream::new));
    set("finish_on_loss", options.finish_on_loss.then(TokenStream::new));
    set("release_in_background", options.release_in_background.then(TokenStream::new));

    code! {
        #private::lock(
            &#private::Site {
                function: ::core::concat!(::core::module_path!(), "::", #name),
                template: #template,
            },
            #client,
            { let mut #list = #private::Keys::new(); #(#pushes)* #list },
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
    let keys = local("keys");
    let mut tokens = code!(#private::Keys::push(&mut #keys, &[#(#values),*]););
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
        Step::Each => local_at(&format!("item{position}"), at).into_token_stream(),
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
