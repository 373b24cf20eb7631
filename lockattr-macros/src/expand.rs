//! Writes the locked function.
//!
//! ```text
//! async fn f(sku: &str) -> R { BODY }
//!
//! async fn f(sku: &str) -> R {
//!     let entering = enter(Some({
//!         let lock = lock(&SITE, client, keys);
//!         let lock = lock.ttl(..);
//!         lock
//!     }));
//!     let outcome = match entering.await {
//!         Ok(ref mut entry) => entry.run(pin!(Some(async move { BODY })), ..).await,
//!         Err(error) => Outcome::Failed(error),
//!     };
//!     outcome.into_result()
//! }
//! ```
//!
//! Each option, and each piece of a key, has a statement of its own. Its temporaries end there, so
//! two options can lock the same mutex.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Error, Expr, Ident, Signature, parse_quote};

use crate::check::Key;
use crate::fixed_text;
use crate::function::{Binding, Function, pattern_bindings};
use crate::hygiene::{code, local, local_at, mentions};
use crate::keys::Source;
use crate::options::{Options, Time};
use crate::parameters::{Parameters, is_handled, is_spent};
use crate::template::{Piece, Step};

pub(crate) fn locked(options: &Options, keys: &[Key], function: &Function) -> TokenStream {
    let Some(boxed) = &function.boxed else {
        let parameters = Parameters::moved(options, function);
        let body = call(options, keys, function, &parameters, &function.body);
        return item(function, &parameters.signature, &body);
    };
    let (before, pin, patterns) = (&boxed.before, &boxed.pin, &boxed.patterns);
    let (parameters, body) = Parameters::of_boxed(options, function, boxed);
    let call = call(options, keys, function, &parameters, &body);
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
    let [returns, value, entering, outcome, entry, lease, error, is_wanted] =
        ["returns", "value", "entering", "outcome", "entry", "lease", "error", "is_wanted"]
            .map(local);
    let library = options.library.clone().unwrap_or_else(|| parse_quote!(::lockattr));
    let private = code!(#library::__private);
    let lock = lock(options, keys, function, body, &private);
    let wanted = parameters.evaluate(match &options.when {
        Some(when) => code!({
            let #is_wanted: ::core::primitive::bool = #when;
            if #is_wanted { ::core::option::Option::Some(#lock) } else { ::core::option::Option::None }
        }),
        None => code!(::core::option::Option::Some(#lock)),
    });
    let enter = match (options.blocking, options.guard.is_some()) {
        (false, false) => code!(enter),
        (false, true) => code!(enter_with_lease),
        (true, false) => code!(enter_blocking),
        (true, true) => code!(enter_blocking_with_lease),
    };
    let entry = if options.blocking || options.finish_on_cancel {
        code!(#entry)
    } else {
        // A move would leave a second copy in the future, beside the matched result.
        code!(ref mut #entry)
    };
    let entered = if options.guard.is_some() { code!((#entry, #lease)) } else { entry };
    let guard = options.guard.as_ref().map(|guard| code!(let #guard: &#library::Lease = &#lease;));
    let Parameters { outside, inside, moved, .. } = parameters;
    // This return never happens. It gives the body the function's return type before rustc reads
    // it, so that `?` and coercions work as they do without the attribute.
    let hint = |moves: TokenStream| code!(if let ::core::option::Option::Some(#value) = #returns.never() { #moves return #value; });
    let (outer_hint, inner_hint) = (
        hint(code!()),
        hint(moved.iter().flatten().map(|binding| binding.consume(&private)).collect()),
    );
    let capture = moved.is_none().then(|| code!(move));
    let run =
        run(options, &code!(#capture), &code!({ #inner_hint #inside #guard { #body } }), &private);
    let (entered_now, finish) =
        ((!options.blocking).then(|| code!(.await)), finish(options, function, &private));
    code! {
        let #returns = #private::Returns::new();
        #outer_hint
        #outside
        let #entering = #private::#enter(#wanted);
        let #outcome = match #entering #entered_now {
            ::core::result::Result::Ok(#entered) => { #run }
            ::core::result::Result::Err(#error) => #private::Outcome::Failed(#error),
        };
        #finish
    }
}

fn run(
    options: &Options,
    capture: &TokenStream,
    block: &TokenStream,
    private: &TokenStream,
) -> TokenStream {
    let [entry, body] = ["entry", "body"].map(local);
    let is_error = is_error(private);
    if options.blocking {
        code!(#private::Entry::run_blocking(#entry, #capture || #block, #is_error))
    } else if options.finish_on_cancel {
        code!(#private::on_cancel_finish_needs_send_and_static_parameters(#entry, async move #block, #is_error).await)
    } else {
        code! {
            let #body = ::core::option::Option::Some(async #capture #block);
            #private::Entry::run(#entry, ::core::pin::pin!(#body), #is_error).await
        }
    }
}

/// A closure that tells whether the body's value is an `Err`. The cooldown, the lock delay and the
/// report of a loss depend on that.
fn is_error(private: &TokenStream) -> TokenStream {
    let value = local("value");
    code!(|#value| #private::Peek(#value).__lockattr_is_error())
}

fn finish(options: &Options, function: &Function, private: &TokenStream) -> TokenStream {
    if let Some(on_error) = &options.on_error {
        let [outcome, handler] = ["outcome", "handler"].map(local);
        let is_error = is_error(private);
        let site = site(options, function, private);
        return code! {
            let #handler = #private::handler(&#outcome, #on_error);
            #private::handle(#site, #outcome, #is_error, #handler)
        };
    }
    // An unsuitable return type is reported at the return type.
    let at = function.output().map_or_else(|| function.signature.ident.span(), Spanned::span);
    let outcome = local_at("outcome", at);
    code!(#private::into_result(#outcome))
}

fn site(options: &Options, function: &Function, private: &TokenStream) -> TokenStream {
    let name = function.signature.ident.unraw().to_string();
    let template = options.keys.iter().map(Source::name).collect::<Vec<_>>().join(",");
    code! {
        &#private::Site { function: ::core::concat!(::core::module_path!(), "::", #name), template: #template }
    }
}

fn lock(
    options: &Options,
    keys: &[Key],
    function: &Function,
    body: &TokenStream,
    private: &TokenStream,
) -> TokenStream {
    let [client, list, lock] = ["client", "keys", "lock"].map(local);
    let chosen_client = match &options.client {
        Some(given) => code!(::core::option::Option::Some(#private::clone_client(&(#given)))),
        None => code!(::core::option::Option::None),
    };
    let checks = options.keys.iter().map(|key| fixed_text::later_checks(key, function, private));
    let mut templates = keys.iter();
    let is_needed_later =
        |name: &Ident| !is_spent(options, body, name) || is_handled(options, name);
    let pushes = options.keys.iter().map(|source| match source {
        Source::Template(_) => {
            templates.next().map(|key| push_keys(key, private)).unwrap_or_default()
        }
        Source::One(key) => {
            let at = Span::mixed_site().located_at(key.span());
            push_key(&[quote_spanned!(at=> &&(#key))], private)
        }
        // To iterate would move it.
        Source::Many(keys @ Expr::Field(_)) => {
            code!(#private::Keys::push_each(&mut #list, ::core::clone::Clone::clone(&#keys));)
        }
        Source::Many(Expr::Path(keys)) if keys.path.get_ident().is_some_and(is_needed_later) => {
            code!(#private::Keys::push_each(&mut #list, ::core::clone::Clone::clone(&#keys));)
        }
        Source::Many(keys) => code!(#private::Keys::push_each(&mut #list, #keys);),
    });

    let mut setters = TokenStream::new();
    let mut set = |name: &str, argument: Option<TokenStream>| {
        let name = Ident::new(name, Span::mixed_site());
        setters.extend(argument.map(|argument| code!(let #lock = #lock.#name(#argument);)));
    };
    let expression = |value: &Option<Expr>| value.as_ref().map(ToTokens::to_token_stream);
    set("ttl", options.ttl.as_ref().map(time));
    set("wait", options.wait.as_ref().map(time));
    set("retry", options.retry.as_ref().map(time));
    set("max_hold", options.max_hold.as_ref().map(time));
    set("min_hold", options.min_hold.as_ref().map(time));
    set("lock_delay", options.lock_delay.as_ref().map(time));
    set("label", options.label.as_ref().map(|label| code!(&(#label))));
    set("renew", expression(&options.renew));
    set("reentrant", options.reentrant.map(|flag| flag.into_token_stream()));
    set("permits", expression(&options.permits));
    set("segments", expression(&options.segments));
    set("wait_forever", options.wait_forever.then(TokenStream::new));
    set("read", options.read.then(TokenStream::new));
    set("batched", options.batched.then(TokenStream::new));
    set("finish_on_loss", options.finish_on_loss.then(TokenStream::new));
    set("keep_on_loss", options.keep_on_loss.then(TokenStream::new));
    set("release_in_background", options.release_in_background.then(TokenStream::new));
    if let Some(cooldown) = options.cooldown.as_ref().map(time) {
        setters.extend(code!(let #lock = #private::with_cooldown(#lock, #cooldown);));
    }

    let site = site(options, function, private);
    code!({
        let #client = #chosen_client;
        let mut #list = #private::Keys::new();
        #(#checks)*
        #(#pushes)*
        let #lock = #private::lock(#site, #client, #list);
        #setters
        #lock
    })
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

fn push_key(pieces: &[TokenStream], private: &TokenStream) -> TokenStream {
    let keys = local("keys");
    code! {
        #(#private::Keys::write(&mut #keys, #pieces);)*
        #private::Keys::end_key(&mut #keys);
    }
}

/// `"s:<items[].sku>"` becomes `for item1 in items.iter() { write(&"s:"); write(&item1.sku); end_key(); }`.
fn push_keys(key: &Key, private: &TokenStream) -> TokenStream {
    // rustc's own errors, such as an unknown field, point at the template.
    let at = Span::mixed_site().located_at(key.span);
    let values = key.pieces.iter().map(|piece| match piece {
        Piece::Text(text) => text.to_token_stream(),
        Piece::Value(placeholder) => access(key.parameter(placeholder), &placeholder.steps, at),
    });
    let values: Vec<_> = values.map(|value| quote_spanned!(at=> &#value)).collect();
    let mut tokens = push_key(&values, private);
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
