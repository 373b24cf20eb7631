//! Keys from expressions, and parameters that an option and the body both use.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use lockattr::testing::isolate;
use lockattr::{ErrorKind, LockError, distributed_lock};

type Result<T = ()> = std::result::Result<T, LockError>;

#[tokio::test]
async fn an_expression_is_a_key_and_is_evaluated_once() {
    fn next(count: &AtomicU32) -> u32 {
        count.fetch_add(1, SeqCst)
    }
    #[distributed_lock(key = ["z:<email>", email.to_lowercase(), next(count), email[..1]])]
    async fn mixed(email: String, count: &AtomicU32) -> Result<String> {
        Ok(email)
    }
    let (locks, count) = (isolate(), AtomicU32::new(7));
    assert_eq!(mixed("A<b>".into(), &count).await.unwrap(), "A<b>");
    assert_eq!(
        (locks.taken(), count.into_inner()),
        (["7", "A", "a<b>", "z:A<b>"].map(String::from).into(), 8)
    );
}

#[tokio::test]
async fn any_list_is_keys() {
    struct Cart {
        ids: Vec<u32>,
    }
    #[distributed_lock(keys = ids.iter().map(|id| format!("item:{id}")))]
    async fn mapped(ids: &[u32]) -> Result {
        Ok(())
    }
    #[distributed_lock(keys = ids)]
    async fn owned(ids: Vec<u32>) -> Result<usize> {
        Ok(ids.len())
    }
    #[distributed_lock(keys = ids)]
    async fn consumed(ids: impl Iterator<Item = u32>) -> Result {
        Ok(())
    }
    #[distributed_lock(keys = cart.ids, blocking = true)]
    fn field(cart: &Cart) -> Result {
        Ok(())
    }
    let locks = isolate();
    tokio::spawn(mapped(&[2, 1, 2])).await.unwrap().unwrap();
    assert_eq!(owned(vec![3]).await.unwrap(), 1);
    consumed(4..6).await.unwrap();
    field(&Cart { ids: vec![6] }).unwrap();
    assert_eq!(locks.taken(), ["item:1", "item:2", "3", "4", "5", "6"]);
    assert_eq!(mapped(&[]).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn on_error_shares_what_the_body_borrows() {
    struct Noisy(&'static str, Arc<Mutex<Vec<(&'static str, bool)>>>, lockattr::Client);
    impl Drop for Noisy {
        fn drop(&mut self) {
            let is_held = futures_util::FutureExt::now_or_never(self.2.inspect("k"))
                .unwrap()
                .unwrap()
                .is_some();
            self.1.lock().unwrap().push((self.0, is_held));
        }
    }
    #[distributed_lock(key = "k", on_error = |_| { log.push(0); format!("{name} failed") })]
    async fn greet(_first: Noisy, name: String, log: &mut Vec<u8>, _last: Noisy) -> String {
        log.push(1);
        format!("hello {name}")
    }
    #[distributed_lock(key = "k", blocking = true, on_error = |_| name.len())]
    #[expect(clippy::needless_pass_by_value, reason = "the key must only borrow it")]
    fn plain(name: String) -> usize {
        name.len() + 1
    }
    #[async_trait::async_trait]
    trait Shop {
        async fn size(&self, name: String) -> usize;
    }
    #[async_trait::async_trait]
    impl Shop for () {
        #[distributed_lock(key = "k", on_error = |_| name.len())]
        async fn size(&self, name: String) -> usize {
            name.len() + 1
        }
    }
    let (locks, drops, mut log) = (isolate(), Arc::<Mutex<Vec<_>>>::default(), Vec::new());
    let noisy = |name| Noisy(name, drops.clone(), locks.client().clone());
    assert_eq!(greet(noisy("first"), "Al".into(), &mut log, noisy("last")).await, "hello Al");
    assert_eq!(*drops.lock().unwrap(), [("last", true), ("first", true)]);
    assert_eq!([plain("Al".into()), ().size("Al".into()).await], [3, 3]);
    (0..3).for_each(|_| locks.fail_next("k", ErrorKind::Busy));
    assert_eq!(greet(noisy("first"), "Al".into(), &mut log, noisy("last")).await, "Al failed");
    assert_eq!(([plain("Al".into()), ().size("Al".into()).await], log), ([2, 2], vec![1, 0]));
}

#[tokio::test(start_paused = true)]
async fn any_plain_value_starts_a_cooldown() {
    #[distributed_lock(key = "k", cooldown = "10s", on_error = |_| false)]
    async fn click() -> bool {
        true
    }
    let _locks = isolate();
    assert_eq!([click().await, click().await], [true, false]);
    tokio::time::advance(std::time::Duration::from_secs(10)).await;
    assert!(click().await);
}
