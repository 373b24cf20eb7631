//! Finds a key template in a constant, whose value the attribute cannot see.
//!
//! The expansion calls this in a `const` block, so a template fails the build. A constant may have
//! any type, and a `const fn` cannot call a trait's method. So [`Peek`] picks a checker by the
//! constant's type, inside a closure that never runs, and only the checker's type is used.

use std::marker::PhantomData;

use super::peek::{Fallback, Peek};

pub(super) const TEMPLATE_IN_CONSTANT: &str = "this constant has a `<placeholder>`, which would be \
    locked as literal text: write the template in the attribute, as in `key = \"stock:<sku>\"`";

/// The checker for a `&str`.
pub struct Text;

/// The checker for an array or a slice of `&str`.
pub struct Texts;

/// Stands for the checker of any other type, which has none.
pub enum Unchecked {}

pub trait Checker: Sized {
    const VALUE: Option<Self>;
}

impl Checker for Text {
    const VALUE: Option<Self> = Some(Self);
}

impl Checker for Texts {
    const VALUE: Option<Self> = Some(Self);
}

impl Checker for Unchecked {
    const VALUE: Option<Self> = None;
}

pub const fn checker<C: Checker>(_: fn() -> PhantomData<C>) -> Option<C> {
    C::VALUE
}

impl Text {
    /// Runs only in the compiler, where a failed assertion is a compile error.
    pub const fn refuse_template(self, text: &str) {
        assert!(!has_placeholder(text), "{}", TEMPLATE_IN_CONSTANT);
    }
}

impl Texts {
    pub const fn refuse_template(self, mut texts: &[&str]) {
        while let [first, rest @ ..] = texts {
            Text.refuse_template(first);
            texts = rest;
        }
    }
}

impl Unchecked {
    /// Its result cannot exist, so rustc plans no drop of the constant after the call. A `const`
    /// block could not run that destructor, and would not compile.
    pub const fn refuse_template<T>(self, _: &T) -> Self {
        self
    }
}

impl<'a> Peek<'_, &'a str> {
    pub fn __lockattr_checker(&self) -> PhantomData<Text> {
        PhantomData
    }

    pub fn __lockattr_text(&self) -> Option<&'a str> {
        Some(self.0)
    }
}

impl Peek<'_, &[&str]> {
    pub fn __lockattr_checker(&self) -> PhantomData<Texts> {
        PhantomData
    }
}

impl<const N: usize> Peek<'_, [&str; N]> {
    pub fn __lockattr_checker(&self) -> PhantomData<Texts> {
        PhantomData
    }
}

impl Fallback {
    pub fn __lockattr_checker(&self) -> PhantomData<Unchecked> {
        PhantomData
    }

    pub fn __lockattr_text(&self) -> Option<&'static str> {
        None
    }
}

/// Whether it has something like `<sku>` or `<order.items[].id()>`. As in a template, `<<` opens none.
pub(super) const fn has_placeholder(text: &str) -> bool {
    let mut unread = text.as_bytes();
    loop {
        unread = match unread {
            [] => return false,
            [b'<', b'<', rest @ ..] => rest,
            [b'<', rest @ ..] if starts_with_closed_path(rest) => return true,
            [_, rest @ ..] => rest,
        };
    }
}

const fn starts_with_closed_path(text: &[u8]) -> bool {
    let [b'a'..=b'z' | b'A'..=b'Z' | b'_' | 0x80.., rest @ ..] = text.trim_ascii_start() else {
        return false;
    };
    let mut unread = rest;
    while let [byte, rest @ ..] = unread
        && is_in_path(*byte)
    {
        unread = rest;
    }
    matches!(unread.trim_ascii_start(), [b'>', ..])
}

const fn is_in_path(byte: u8) -> bool {
    byte.is_ascii_alphanumeric()
        || matches!(byte, b'_' | b'.' | b'#' | b'(' | b')' | b'[' | b']' | 0x80..)
}

/// Each of these fails the build. They are doctests because trybuild runs `cargo check`, which
/// evaluates no `const` block.
///
/// ```compile_fail,E0080
/// mod keys { pub static STOCK: &str = "stock:<sku>"; }
/// #[lockattr::distributed_lock(key = ["till", keys::STOCK.to_string()])]
/// async fn sell(sku: &str) -> anyhow::Result<()> { Ok(()) }
/// #[tokio::main] async fn main() { sell("tea").await.unwrap() }
/// ```
///
/// ```compile_fail,E0080
/// struct Shop;
/// impl Shop {
///     const KEY: &str = "stock:<sku>";
///     #[lockattr::distributed_lock(key = format!("{}:1", &Self::KEY))]
///     async fn sell(sku: &str) -> anyhow::Result<()> { Ok(()) }
/// }
/// #[tokio::main] async fn main() { Shop::sell("tea").await.unwrap() }
/// ```
///
/// ```compile_fail,E0080
/// const KEYS: [&str; 2] = ["till", "stock:<sku>"];
/// #[lockattr::distributed_lock(keys = KEYS)]
/// async fn sell(sku: &str) -> anyhow::Result<()> { Ok(()) }
/// #[tokio::main] async fn main() { sell("tea").await.unwrap() }
/// ```
///
/// ```compile_fail,E0080
/// const STOCK: &str = "stock:<sku>";
/// #[lockattr::distributed_lock(keys = [format!("{STOCK}:1")])]
/// async fn sell(sku: &str) -> anyhow::Result<()> { Ok(()) }
/// #[tokio::main] async fn main() { sell("tea").await.unwrap() }
/// ```
///
/// ```compile_fail,E0080
/// #[lockattr::distributed_lock(key = concat!("stock:<", stringify!(sku), ">"))]
/// async fn sell(sku: &str) -> anyhow::Result<()> { Ok(()) }
/// #[tokio::main] async fn main() { sell("tea").await.unwrap() }
/// ```
#[cfg(doctest)]
struct RefusedConstants;

#[cfg(test)]
mod tests {
    use super::has_placeholder;

    #[test]
    fn a_placeholder_is_a_path_in_single_brackets() {
        for text in ["<a>", "a->b:< c >", "<<<é>", "<a <self.r#type[].0.id()>"] {
            assert!(has_placeholder(text), "{text}");
        }
        for text in ["", "<", "<>", "<a", "a>", "<<a>>", "<1>", "<a b>", "<a@b.c>"] {
            assert!(!has_placeholder(text), "{text}");
        }
    }
}
