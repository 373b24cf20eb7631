//! Constants as keys. Those that fail the build are doctests in `lockattr/src/expansion/constant.rs`.

#![forbid(unreachable_code, unused_variables)]

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;
use std::sync::LazyLock;

use lockattr::testing::isolate;
use lockattr::{ErrorKind, distributed_lock};
use lockattr_tests::kind;

use crate::Result;

const STOCK: &str = "stock:<sku>";

#[tokio::test]
async fn text_with_no_placeholder_is_a_key() {
    mod keys {
        pub const ARROW: &str = "a->b<c";
    }
    const ESCAPED: &str = "<<d>>";
    static NUMBER: &str = "<1>";
    const ARRAY: [&str; 1] = ["f"];
    const SLICE: &[&str] = &["g"];

    #[distributed_lock(key = [keys::ARROW, &ESCAPED, NUMBER.to_string(), concat!("e", 1), format!("{NUMBER}{id}")])]
    async fn each(id: u8) -> Result<()> {
        Ok(())
    }
    #[distributed_lock(keys = if is_array { &ARRAY } else { SLICE })]
    async fn list(is_array: bool) -> Result<()> {
        Ok(())
    }
    let locks = isolate();
    each(2).await.unwrap();
    list(true).await.unwrap();
    list(false).await.unwrap();
    assert_eq!(locks.taken(), ["<1>", "<1>2", "<<d>>", "a->b<c", "e1", "f", "g"]);
}

/// Const evaluation can neither drop it nor keep a reference to it.
struct Awkward(Cell<u8>);

impl Drop for Awkward {
    fn drop(&mut self) {}
}

impl fmt::Display for Awkward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<a{}>", self.0.get())
    }
}

#[tokio::test]
#[allow(clippy::declare_interior_mutable_const, clippy::borrow_interior_mutable_const)]
async fn a_constant_of_any_type_is_a_key() {
    const AWKWARD: Awkward = Awkward(Cell::new(1));
    const COW: Cow<'_, str> = Cow::Borrowed("cow");
    static LAZY: LazyLock<String> = LazyLock::new(|| "<lazy>".into());

    trait Named {
        type Key: fmt::Display;
        const KEY: Self::Key;
    }
    struct Shard<const N: usize>;
    impl<const N: usize> Named for Shard<N> {
        type Key = &'static str;
        const KEY: &'static str = "shard";
    }
    impl<const N: usize> Shard<N> {
        #[distributed_lock(key = [N, Self::KEY, T::KEY, AWKWARD, COW, *LAZY, u8::MAX])]
        async fn call<T: Named>() -> Result<()> {
            Ok(())
        }
    }
    let locks = isolate();
    Shard::<7>::call::<Shard<0>>().await.unwrap();
    assert_eq!(locks.taken(), ["255", "7", "<a1>", "<lazy>", "cow", "shard"]);
}

#[tokio::test]
async fn brackets_in_a_run_time_value_stay_text() {
    #[distributed_lock(key = [name, Name, format!("a:<{name}>"), format!("b:{STOCK}", STOCK = name)])]
    #[allow(non_snake_case)]
    async fn call(name: &'static str, Name: &'static str) -> Result<()> {
        Ok(())
    }
    let locks = isolate();
    call("<x>", "<y>").await.unwrap();
    assert_eq!(locks.taken(), ["<x>", "<y>", "a:<<x>>", "b:<x>"]);
}

#[tokio::test]
async fn a_function_may_fill_in_a_constant() {
    fn fill(template: &str, sku: &str) -> String {
        template.replace("<sku>", sku)
    }
    #[distributed_lock(key = [STOCK.replace("<sku>", sku), fill(STOCK, "rice")])]
    async fn call(sku: &str) -> Result<()> {
        Ok(())
    }
    let locks = isolate();
    call("tea").await.unwrap();
    assert_eq!(locks.taken(), ["stock:rice", "stock:tea"]);
}

#[tokio::test]
async fn a_template_in_a_field_of_a_constant_is_refused_before_locking() {
    struct Names {
        stock: &'static str,
        till: &'static str,
        count: u8,
    }
    const NAMES: Names = Names { stock: STOCK, till: "till", count: 1 };
    static LAZY: LazyLock<Names> = LazyLock::new(|| NAMES);

    #[distributed_lock(key = ["other", NAMES.stock])]
    async fn constant() -> Result<()> {
        Ok(())
    }
    #[distributed_lock(keys = [LAZY.stock.to_owned()])]
    async fn lazy() -> Result<()> {
        Ok(())
    }
    #[distributed_lock(key = [NAMES.till, LAZY.count])]
    async fn plain() -> Result<()> {
        Ok(())
    }
    let locks = isolate();
    assert_eq!(kind(constant().await), ErrorKind::InvalidInput);
    assert_eq!(kind(lazy().await), ErrorKind::InvalidInput);
    plain().await.unwrap();
    assert_eq!(locks.taken(), ["1", "till"]);
}
