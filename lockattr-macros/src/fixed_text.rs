//! Refuses a template that hides in a key's expression, where it would be locked as it is written.
//!
//! Only text that is fixed in the program counts, and only where it reaches the key unchanged. So
//! `STOCK.replace("<sku>", sku)` passes, and so does any parameter.

use proc_macro2::{Span, TokenStream};
use quote::quote_spanned;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{BinOp, Block, Expr, Ident, LitStr, Macro, Result, Stmt, Token, parse_quote};

use crate::function::Function;
use crate::hygiene::local;
use crate::keys::{self, Source};
use crate::options::Options;
use crate::syntax::{string, ungroup};
use crate::template;

/// Functions that give the text of their argument, as `String::from` does.
const CONVERSIONS: [&str; 5] = ["Borrowed", "Some", "from", "once", "to_string"];

enum Part {
    /// The macro can read it.
    Literal(LitStr),
    /// Only rustc can read it, while it builds the function.
    Constant(Expr),
    /// A field of a constant or a static. It is read at run time, since it may be behind a `LazyLock`.
    Field(Expr),
}

pub(crate) fn check(options: &Options, function: &Function) -> Result<()> {
    for part in options.keys.iter().flat_map(|source| parts(source, function)) {
        if let Part::Literal(text) = part
            && template::has_placeholder(&text.value())
        {
            return Err(keys::inside_an_expression(text.span()));
        }
    }
    Ok(())
}

/// Statements that check the parts which the macro cannot read.
pub(crate) fn later_checks(
    source: &Source,
    function: &Function,
    private: &TokenStream,
) -> TokenStream {
    let [keys, checker] = ["keys", "checker"].map(local);
    let statement = |part: Part| match part {
        Part::Literal(_) => TokenStream::new(),
        Part::Constant(value) => quote_spanned! {Span::mixed_site().located_at(value.span())=>
            const {
                if let ::core::option::Option::Some(#checker) =
                    #private::checker(|| #private::Peek(&#value).__lockattr_checker())
                {
                    #checker.refuse_template(&#value);
                }
            };
        },
        Part::Field(value) => quote_spanned! {Span::mixed_site()=>
            #private::Keys::refuse_template(&mut #keys, #private::Peek(&#value).__lockattr_text());
        },
    };
    parts(source, function).into_iter().map(statement).collect()
}

fn parts(source: &Source, function: &Function) -> Vec<Part> {
    let variables = function.bindings().into_iter().map(|binding| binding.name).collect();
    let mut search = Search { variables, found: Vec::new() };
    match source {
        Source::Template(_) => {}
        Source::One(value) | Source::Many(value) => search.expression(value),
    }
    search.found
}

struct Search {
    /// Names that are no constants, however they are spelled.
    variables: Vec<Ident>,
    found: Vec<Part>,
}

impl Search {
    fn expression(&mut self, value: &Expr) {
        match value {
            Expr::Lit(_) => self.found.extend(string(value).map(Part::Literal)),
            Expr::Path(_) if self.is_constant(value) => {
                self.found.push(Part::Constant(value.clone()))
            }
            Expr::Field(_) if self.is_constant(value) => {
                self.found.push(Part::Field(value.clone()))
            }
            Expr::Macro(call) => self.macro_call(&call.mac),
            Expr::Group(inner) => self.expression(&inner.expr),
            Expr::Index(inner) => self.expression(&inner.expr),
            Expr::Paren(inner) => self.expression(&inner.expr),
            Expr::Reference(inner) => self.expression(&inner.expr),
            Expr::Unary(inner) => self.expression(&inner.expr),
            Expr::Block(inner) => self.block(&inner.block),
            Expr::Array(list) => list.elems.iter().for_each(|item| self.expression(item)),
            Expr::Match(choice) => choice.arms.iter().for_each(|arm| self.expression(&arm.body)),
            Expr::If(choice) => {
                self.block(&choice.then_branch);
                choice.else_branch.iter().for_each(|(_, other)| self.expression(other));
            }
            Expr::Binary(sum) if matches!(sum.op, BinOp::Add(_)) => {
                self.expression(&sum.left);
                self.expression(&sum.right);
            }
            // A method with arguments may fill in the placeholder.
            Expr::MethodCall(call) if call.args.is_empty() || call.method == "join" => {
                self.expression(&call.receiver);
            }
            Expr::Call(call) if is_conversion(&call.func) => {
                call.args.iter().for_each(|argument| self.expression(argument));
            }
            _ => {}
        }
    }

    /// A block with statements is skipped, since its names mean nothing outside it.
    fn block(&mut self, block: &Block) {
        match &block.stmts[..] {
            [Stmt::Expr(value, None)] => self.expression(value),
            [Stmt::Macro(call)] => self.macro_call(&call.mac),
            _ => {}
        }
    }

    fn macro_call(&mut self, call: &Macro) {
        let Some(name) = call.path.segments.last() else { return };
        let Ok(arguments) = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated)
        else {
            return;
        };
        let arguments: Vec<Expr> = arguments.into_iter().map(ungroup).collect();
        match name.ident.to_string().as_str() {
            "concat" => self.found.push(concatenation(call, &arguments)),
            "format" | "format_args" => self.format(&arguments),
            "vec" => arguments.iter().for_each(|item| self.expression(item)),
            _ => {}
        }
    }

    fn format(&mut self, arguments: &[Expr]) {
        let mut captured = arguments.first().and_then(string).map(captures).unwrap_or_default();
        for argument in arguments {
            match argument {
                Expr::Assign(named) => {
                    captured.retain(|name| !is_named(&named.left, name));
                    self.expression(&named.right);
                }
                positional => self.expression(positional),
            }
        }
        for name in captured {
            self.expression(&parse_quote!(#name));
        }
    }

    /// Whether it names a constant or a static, or a field of one.
    fn is_constant(&self, value: &Expr) -> bool {
        match value {
            Expr::Field(field) => self.is_constant(&field.base),
            Expr::Group(inner) => self.is_constant(&inner.expr),
            Expr::Path(named) => named.path.get_ident().is_none_or(|name| {
                name.to_string().starts_with(char::is_uppercase) && !self.variables.contains(name)
            }),
            _ => false,
        }
    }
}

fn concatenation(call: &Macro, arguments: &[Expr]) -> Part {
    let pieces: Option<Vec<LitStr>> = arguments.iter().map(string).collect();
    match pieces {
        Some(pieces) => {
            let text: String = pieces.iter().map(LitStr::value).collect();
            Part::Literal(LitStr::new(&text, call.path.span()))
        }
        None => Part::Constant(parse_quote!(#call)),
    }
}

/// The names in a format string's `{name}` and `{name:spec}`.
fn captures(format: LitStr) -> Vec<Ident> {
    let text = format.value().replace("{{", "");
    let mut names = Vec::new();
    for rest in text.split('{').skip(1) {
        let written = rest.split([':', '}']).next().unwrap_or_default();
        if let Ok(mut name) = syn::parse_str::<Ident>(written) {
            name.set_span(format.span());
            names.push(name);
        }
    }
    names
}

fn is_named(value: &Expr, name: &Ident) -> bool {
    matches!(value, Expr::Path(named) if named.path.is_ident(name))
}

fn is_conversion(function: &Expr) -> bool {
    let Expr::Path(named) = function else { return false };
    let last = named.path.segments.last();
    last.is_some_and(|last| CONVERSIONS.iter().any(|name| last.ident == name))
}
