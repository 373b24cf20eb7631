//! The attribute builds wherever the plain function does.

use lockattr::distributed_lock;

use crate::{LOCKS, Result};

#[forbid(unused_imports, unused_mut, unused_variables, unreachable_code, unused_braces)]
#[allow(dead_code, non_camel_case_types, non_upper_case_globals)]
mod hostile {
    use super::{LOCKS, Result, distributed_lock};

    // A `let` of any of these names would be a pattern.
    struct keys;
    struct returns;
    struct value;
    struct entering;
    struct outcome;
    struct entry;
    struct lease;
    struct error;
    struct body;
    struct wanted;
    struct bool;
    static item0: () = ();
    const _unnamed1: () = ();

    /// Takes over any method call that is not spelled as a path.
    trait Everything {
        fn run(&self) {}
        fn is_error(&self) {}
    }

    impl<T> Everything for T {}

    #[distributed_lock(key = "hygiene:<list[]>", client = LOCKS, when = !list.is_empty())]
    pub async fn listed(list: &[u8], _: u8) -> Result<u8> {
        Ok(1)
    }

    #[distributed_lock(key = "hygiene:<id>", client = LOCKS, guard = lock, on_error = |_| 0)]
    pub async fn handled((id, _): (u8, u8), mut total: u8) -> u8 {
        total += u8::from(lock.is_held());
        total
    }
}

struct Opaque;

#[distributed_lock(key = "hygiene:<id>", client = LOCKS)]
#[tracing::instrument(skip(name))]
async fn traced((id, name): (u8, Opaque), _: Opaque) -> Result<u8> {
    let Opaque = name;
    Ok(id)
}

#[async_trait::async_trait]
trait Boxed {
    async fn call(&self, pair: (u8, u8), only_in_key: u8) -> Result<u8>;
}

#[forbid(unused_mut, unused_variables)]
#[async_trait::async_trait]
impl Boxed for Opaque {
    #[distributed_lock(key = "hygiene:<id>:<only_in_key>", client = LOCKS)]
    async fn call(&self, (id, mut total): (u8, u8), only_in_key: u8) -> Result<u8> {
        total += 1;
        Ok(total)
    }
}

#[no_implicit_prelude]
mod bare {
    #[::lockattr::distributed_lock(key = "hygiene:<id>", client = crate::LOCKS, on_error = |_| 0)]
    pub async fn call(id: u8) -> u8 {
        id
    }
}

#[tokio::test]
async fn the_callers_names_and_lints_do_not_matter() {
    assert_eq!(hostile::listed(&[1, 2], 0).await.unwrap(), 1);
    assert_eq!(hostile::handled((1, 0), 1).await, 2);
    assert_eq!(traced((3, Opaque), Opaque).await.unwrap(), 3);
    assert_eq!(Opaque.call((1, 3), 0).await.unwrap(), 4);
    assert_eq!(bare::call(5).await, 5);
}
