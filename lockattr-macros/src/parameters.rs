//! Moves the parameters into the body, so that they drop before the release, and in the order of
//! a plain function: last first, and a pattern's bindings before what it leaves unnamed.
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
use syn::{Attribute, FnArg, Ident, Pat, Signature, parse_quote_spanned};

use crate::function::{Binding, Function, cfgs, parameter_bindings, pattern_bindings};
use crate::hygiene::{code, local, mentions};
use crate::options::Options;

pub(crate) struct Parameters {
    pub(crate) signature: Signature,
    /// Statements ahead of the options.
    pub(crate) outside: TokenStream,
    /// Statements that open the body.
    pub(crate) inside: TokenStream,
    /// The arguments that go in whole, with their patterns.
    whole: Vec<(Ident, Pat)>,
}

impl Parameters {
    /// For a function that has moved its parameters into a future itself.
    pub(crate) fn untouched(function: &Function) -> Self {
        let signature = function.signature.clone();
        Self { signature, outside: code!(), inside: code!(), whole: Vec::new() }
    }

    pub(crate) fn moved(options: &Options, function: &Function) -> Self {
        // What `on_error` names stays outside.
        let handler = options.on_error.to_token_stream();
        let stays = |binding: &Binding| mentions(handler.clone(), &binding.name.to_string());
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
        parameters.inside =
            captured.iter().rev().filter(|b| !stays(b)).map(Binding::mention).collect();
        parameters.inside.extend(locals);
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

fn is_instrument(attribute: &Attribute) -> bool {
    mentions(attribute.meta.to_token_stream(), "instrument")
}
