//! Moves the parameters into the body, so that they drop before the release, and in the order of
//! a plain function: last first, and a pattern's bindings before what it leaves unnamed.
//!
//! What `on_error` needs too must stay behind, and the body then borrows it.
//!
//! A plain name is captured. A pattern would leave its unnamed parts behind, so the whole argument
//! goes in under a name of ours and is taken apart there. The options see its bindings from a match
//! guard, which moves nothing.
//!
//! ```text
//! async fn f((id, _): (A, B))
//!
//! async fn f(argument: (A, B)) {
//!     match argument { (id, _) if { OPTIONS; false } => unreachable!(), _ => {} }
//!     async move { let argument = argument; let (id, _) = argument; BODY }
//! }
//! ```

use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::{Attribute, FnArg, Ident, Pat, Signature, Type, parse_quote_spanned};

use crate::function::{
    Binding, Boxed, Function, cfgs, parameter_bindings, pattern_bindings, type_of,
};
use crate::hygiene::{code, local, mentions};
use crate::keys::Source;
use crate::options::Options;

pub(crate) struct Parameters {
    pub(crate) signature: Signature,
    /// Statements ahead of the options.
    pub(crate) outside: TokenStream,
    /// Statements that open the body.
    pub(crate) inside: TokenStream,
    /// If the body is to borrow some, the others, which it must still move in.
    pub(crate) moved: Option<Vec<Binding>>,
    /// The arguments that go in whole, with their patterns.
    whole: Vec<(Ident, Pat)>,
}

impl Parameters {
    fn untouched(function: &Function) -> Self {
        let signature = function.signature.clone();
        Self { signature, outside: code!(), inside: code!(), moved: None, whole: Vec::new() }
    }

    /// For a function that has moved its parameters into a future itself, with that future's body.
    pub(crate) fn of_boxed(
        options: &Options,
        function: &Function,
        boxed: &Boxed,
    ) -> (Self, TokenStream) {
        let borrows = must_borrow(options, function);
        let written =
            boxed.body.iter().filter(|(moved, _)| moved.is_none()).map(|(_, code)| code.clone());
        let written: TokenStream = written.collect();
        let stays = |name: &Ident| {
            (borrows && is_handled(options, name)) || is_spent(options, &written, name)
        };
        let body = boxed.body.iter().filter(|(moved, _)| !moved.as_ref().is_some_and(stays));
        let parameters = Self { moved: borrows.then(Vec::new), ..Self::untouched(function) };
        (parameters, body.map(|(_, code)| code.clone()).collect())
    }

    pub(crate) fn moved(options: &Options, function: &Function) -> Self {
        let stays = |binding: &Binding| {
            is_handled(options, &binding.name) || is_spent(options, &function.body, &binding.name)
        };
        // It expands after us, and would record a name of ours or miss one that it is to skip.
        let is_instrumented = function.attributes.iter().any(is_instrument);

        let mut parameters = Self::untouched(function);
        let mut locals = TokenStream::new();
        for (index, parameter) in parameters.signature.inputs.iter_mut().enumerate() {
            let FnArg::Typed(typed) = parameter else { continue };
            let (cfg, pattern) = (cfgs(&typed.attrs), (*typed.pat).clone());
            let bindings = pattern_bindings(&pattern, &typed.attrs);
            let is_name = matches!(&pattern, Pat::Ident(name) if name.by_ref.is_none() && name.subpat.is_none());
            let is_bound = !bindings.is_empty();
            if is_name
                || is_instrumented
                || (is_bound && !cfg.is_empty())
                || bindings.iter().any(stays)
            {
                // Locals drop before captures, so what follows a local must be one too.
                let follows_local = !locals.is_empty();
                for binding in bindings.iter().filter(|b| follows_local && !stays(b)) {
                    parameters.outside.extend(binding.touch());
                    locals.extend(binding.rebind());
                }
                continue;
            }
            let name = local(&format!("argument{index}"));
            locals.extend(code!(#(#cfg)* let mut #name = #name;));
            locals.extend(is_bound.then(|| code!(let #pattern = #name;)));
            locals.extend(bindings.iter().filter(|b| !b.is_silenced()).map(Binding::mention));
            *typed.pat = parse_quote_spanned!(name.span()=> mut #name);
            parameters.whole.extend(is_bound.then_some((name, pattern)));
        }
        // Captures drop in the order of their first mention.
        let captured = parameter_bindings(&parameters.signature);
        let captured: Vec<_> = captured.into_iter().rev().filter(|b| !stays(b)).collect();
        parameters.inside = captured.iter().map(Binding::mention).collect();
        parameters.inside.extend(locals);
        parameters.moved = must_borrow(options, function).then_some(captured);
        parameters
    }

    /// `value`, an `Option`, evaluated with every binding in scope.
    pub(crate) fn evaluate(&self, value: TokenStream) -> TokenStream {
        if self.whole.is_empty() {
            return value;
        }
        let result = local("result");
        let statement = self.whole.iter().fold(code!(#result = #value;), |inner, (name, pattern)| {
            let bindings = pattern_bindings(pattern, &[]);
            let uses = bindings.iter().filter(|b| !b.is_silenced()).map(Binding::mention);
            let writes = bindings.iter().map(Binding::touch);
            code! {
                match #name {
                    #pattern if { #(#uses)* #inner false } => { #(#writes)* ::core::unreachable!() }
                    _ => {}
                }
            }
        });
        code!({ let mut #result = ::core::option::Option::None; #statement #result })
    }
}

pub(crate) fn is_handled(options: &Options, name: &Ident) -> bool {
    mentions(options.on_error.to_token_stream(), &name.to_string())
}

/// Only `keys` uses it, and may consume it.
pub(crate) fn is_spent(options: &Options, body: &TokenStream, name: &Ident) -> bool {
    let name = name.to_string();
    let uses = |source: &Source| matches!(source, Source::Many(list) if mentions(list.to_token_stream(), &name));
    name != "self" && options.keys.iter().any(uses) && !mentions(body.clone(), &name)
}

/// Whether `on_error` names a parameter that a move into the body could take from it. A copy serves
/// better where there is one: it needs no `Sync`, and the body's changes stay in it.
fn must_borrow(options: &Options, function: &Function) -> bool {
    let is_named = |parameter: &&FnArg| match parameter {
        FnArg::Receiver(receiver) => {
            is_handled(options, &Ident::new("self", receiver.self_token.span))
        }
        FnArg::Typed(typed) => {
            pattern_bindings(&typed.pat, &[]).iter().any(|b| is_handled(options, &b.name))
        }
    };
    let is_shared = |written| matches!(written, Type::Reference(to) if to.mutability.is_none());
    !function.signature.inputs.iter().filter(is_named).map(type_of).all(is_shared)
        && !options.finish_on_cancel
        && !mentions(function.signature.to_token_stream(), "Copy")
        && !function.bindings().iter().any(|b| b.is_mut && is_handled(options, &b.name))
}

fn is_instrument(attribute: &Attribute) -> bool {
    mentions(attribute.meta.to_token_stream(), "instrument")
}
