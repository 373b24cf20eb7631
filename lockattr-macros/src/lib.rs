//! The `#[distributed_lock]` attribute. Depend on `lockattr`, which re-exports and documents it.
//!
//! The stages are parse (`options`, `keys`, `function`), check (`check`, `escape`, `fixed_text`) and expand
//! (`expand`, `parameters`). The expansion is a thin call into the library and holds no locking logic.

mod check;
mod escape;
mod expand;
mod fixed_text;
mod function;
mod hygiene;
mod keys;
mod options;
mod parameters;
mod suggest;
mod syntax;
mod template;

use proc_macro::TokenStream;

#[proc_macro_attribute]
pub fn distributed_lock(options: TokenStream, item: TokenStream) -> TokenStream {
    let function = match syn::parse::<function::Function>(item.clone()) {
        Ok(function) => function,
        Err(error) => {
            let mut output = TokenStream::from(error.into_compile_error());
            output.extend(item);
            return output;
        }
    };
    let options = proc_macro2::TokenStream::from(options);
    let expansion = syn::parse2(options.clone()).and_then(|options| {
        let keys = check::check(&options, &function)?;
        Ok(expand::locked(&options, &keys, &function))
    });
    expansion
        .unwrap_or_else(|error| expand::rejected(error, options::guard_name(options), &function))
        .into()
}
