use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use futures_util::FutureExt;
use lockattr::{Client, Guard, Lease, Lock, LockError, distributed_lock};

use crate::{LOCKS, Result, held};

struct Shop {
    name: String,
    locks: Client,
}

fn shop() -> Shop {
    Shop { name: "a".into(), locks: Client::in_memory() }
}

impl Shop {
    #[distributed_lock(key = "<self.name>", client = self.locks)]
    async fn borrow(&self) -> Result<&str> {
        Ok(&self.name)
    }

    #[distributed_lock(key = "<self.name>", client = self.locks)]
    async fn borrow_mut(&mut self) -> Result<&mut String> {
        self.name.push('b');
        Ok(&mut self.name)
    }

    #[distributed_lock(key = "<self.name>", client = self.locks)]
    async fn own(mut self) -> Result<Self> {
        self.name.push('c');
        Ok(self)
    }

    #[distributed_lock(key = "<self.name>", client = self.locks)]
    async fn pinned(self: Pin<&mut Self>) -> Result<Vec<String>> {
        Ok(held(&self.locks).await)
    }

    #[distributed_lock(key = "<self.name>", client = self.locks)]
    async fn shared(self: Arc<Self>) -> Result<usize> {
        Ok(Arc::strong_count(&self))
    }
}

#[tokio::test]
async fn every_receiver() {
    let mut shop = shop();
    assert_eq!(shop.borrow().await.unwrap(), "a");
    assert_eq!(shop.borrow_mut().await.unwrap(), "ab");
    let mut shop = shop.own().await.unwrap();
    assert_eq!(Pin::new(&mut shop).pinned().await.unwrap(), ["abc"]);
    assert_eq!(Arc::new(shop).shared().await.unwrap(), 1);
}

#[tokio::test]
async fn generics_patterns_and_impl_trait() {
    #[distributed_lock(key = "g:<id><first><second><name>", client = LOCKS, guard = lock)]
    async fn r#match<T, const N: usize>(
        id: impl Display,
        (first, [second, ..]): (T, [u8; 2]),
        Shop { name, .. }: &Shop,
        #[cfg(any())] absent: u8,
        _: (),
    ) -> Result<impl Display>
    where
        T: Display,
    {
        Ok(format!("{}{N}", lock.key()))
    }
    assert_eq!(r#match::<_, 4>(1, (2, [3, 0]), &shop(), ()).await.unwrap().to_string(), "g:123a4");
}

#[tokio::test]
async fn question_mark_return_and_coercion() {
    #[distributed_lock(key = "c", client = LOCKS)]
    async fn boxed(
        text: &str,
    ) -> std::result::Result<Box<dyn Display>, Box<dyn std::error::Error>> {
        if text.is_empty() {
            return Ok(Box::new("none"));
        }
        Ok(Box::new(text.parse::<u8>()?))
    }
    #[distributed_lock(key = "<key>", client = LOCKS)]
    async fn io(key: &str) -> std::io::Result<&'static [u8]> {
        #![allow(clippy::unnecessary_wraps)]
        const BYTES: [u8; 1] = [1];
        Ok(&BYTES)
    }
    #[distributed_lock(key = "c", client = LOCKS)]
    async fn bails() -> anyhow::Result<u8> {
        anyhow::bail!("own")
    }
    assert_eq!(boxed("").await.unwrap().to_string(), "none");
    assert_eq!(boxed("7").await.unwrap().to_string(), "7");
    assert!(boxed("x").await.is_err());
    assert_eq!(io("c").await.unwrap(), [1]);
    assert_eq!(io("").await.unwrap_err().kind(), std::io::ErrorKind::InvalidInput);
    assert_eq!(bails().await.unwrap_err().to_string(), "own");
}

trait Native {
    fn locks(&self) -> &Client;

    #[distributed_lock(key = "n:<id>", client = self.locks())]
    async fn provided(&self, id: u8) -> Result<Vec<String>> {
        Ok(held(self.locks()).await)
    }
}

impl Native for Shop {
    fn locks(&self) -> &Client {
        &self.locks
    }
}

#[async_trait]
trait Boxed: Send {
    async fn required(
        &mut self,
        pair: (u8, String),
        extra: u8,
    ) -> anyhow::Result<Box<dyn Display + Send>>;

    #[tracing::instrument(skip_all)]
    #[distributed_lock(key = "b:<text>", client = client)]
    async fn provided(&self, client: &Client, text: &str) -> anyhow::Result<Vec<String>> {
        text.parse::<u8>()?;
        Ok(held(client).await)
    }

    #[distributed_lock(key = "u<only_in_the_key>", client = LOCKS, on_error = |_| ())]
    async fn unit(&self, ran: &mut bool, only_in_the_key: u8) {
        *ran = true;
    }
}

#[async_trait]
impl Boxed for Shop {
    #[distributed_lock(key = "<self.name>:<id>", client = self.locks, guard = lock)]
    #[tracing::instrument(skip_all)]
    async fn required(
        &mut self,
        (id, mut text): (u8, String),
        _: u8,
    ) -> anyhow::Result<Box<dyn Display + Send>> {
        text.push('1');
        self.name = format!("{}:{}", lock.key(), text.parse::<u8>()?);
        Ok(Box::new(self.name.clone()))
    }
}

#[tokio::test]
async fn trait_methods() {
    assert_eq!(Native::provided(&shop(), 1).await.unwrap(), ["n:1"]);
    let (mut object, mut ran): (Box<dyn Boxed + Sync>, _) = (Box::new(shop()), false);
    assert_eq!(object.required((1, "2".into()), 0).await.unwrap().to_string(), "a:1:21");
    assert_eq!(object.provided(&Client::in_memory(), "3").await.unwrap(), ["b:3"]);
    object.unit(&mut ran, 1).await;
    assert!(ran);
}

#[tokio::test]
async fn beside_instrument_and_as_an_axum_handler() {
    #[tracing::instrument(skip(client), err)]
    #[distributed_lock(key = "above:<id>", client = client)]
    async fn above(client: &Client, id: u8) -> Result<Vec<String>> {
        below(client, id).await
    }
    #[distributed_lock(key = "below:<id>", client = client)]
    #[tracing::instrument(skip(client), ret)]
    async fn below(client: &Client, id: u8) -> Result<Vec<String>> {
        Ok(held(client).await)
    }
    #[distributed_lock(key = "http:<id>", client = client, on_error = |_| Err(StatusCode::CONFLICT))]
    async fn handler(
        State(client): State<Client>,
        Path(id): Path<u8>,
    ) -> std::result::Result<String, StatusCode> {
        Ok(above(&client, id).await.map_err(|_| StatusCode::IM_A_TEAPOT)?.join(" "))
    }
    let _: axum::Router<Client> = axum::Router::new().route("/{id}", axum::routing::get(handler));
    assert_eq!(
        handler(State(Client::in_memory()), Path(1)).await.unwrap(),
        "above:1 below:1 http:1"
    );
}

#[tokio::test]
async fn written_by_a_macro_and_hygienic() {
    macro_rules! locked {
        ($name:ident($parameter:ident), $key:literal, $ttl:expr, $guard:ident, $body:block) => {
            #[distributed_lock(key = $key, ttl = $ttl, client = LOCKS, guard = $guard)]
            async fn $name($parameter: u8, inner: u8) -> Result<String> $body
        };
    }
    locked!(call(outer), "m:<outer><inner>", "10s", lock, { Ok(lock.key().into()) });

    #[distributed_lock(key = "h:<keys><body><entry[]>", client = LOCKS, guard = lease)]
    async fn clashing(
        keys: u8,
        body: u8,
        entry: [u8; 1],
        returns: u8,
        outcome: u8,
    ) -> Result<String> {
        Ok(format!("{}{keys}{body}{returns}{outcome}", lease.key()))
    }
    assert_eq!(call(1, 2).await.unwrap(), "m:12");
    assert_eq!(clashing(1, 2, [3], 4, 5).await.unwrap(), "h:1231245");
}

/// Records its drop, and whether a key was still held.
struct Noisy<'a>(char, &'a RefCell<String>, &'a str);

impl Drop for Noisy<'_> {
    fn drop(&mut self) {
        let is_held = LOCKS.inspect(self.2).now_or_never().unwrap().unwrap().is_some();
        self.1.borrow_mut().push(if is_held { self.0.to_ascii_uppercase() } else { self.0 });
    }
}

macro_rules! both {
    ($($name:ident $(#[$attribute:meta])?),+) => {$(
        impl Noisy<'_> {
            $(#[$attribute])?
            async fn $name(self, first: Self, _: Self, (_left, right): (Self, Self), _last: Self, hang: bool) -> Result<()> {
                let _local = Noisy('l', first.1, right.2);
                if hang {
                    std::future::pending::<()>().await;
                }
                Ok(())
            }
        }
    )+};
}
both!(plain, locked #[distributed_lock(key = "d", client = LOCKS)]);

#[tokio::test]
async fn parameters_drop_in_their_usual_order_and_before_the_release() {
    for hang in [false, true] {
        let log = RefCell::default();
        let new = |name| Noisy(name, &log, "d");
        new('s').plain(new('a'), new('b'), (new('c'), new('d')), new('e'), hang).now_or_never();
        let expected = log.take().to_uppercase();
        new('s').locked(new('a'), new('b'), (new('c'), new('d')), new('e'), hang).now_or_never();
        assert_eq!(log.take(), expected);
    }
}

struct Parts<'a> {
    named: Noisy<'a>,
    _rest: Noisy<'a>,
}

macro_rules! both_with_patterns {
    ($($name:ident $(#[$attribute:meta])? $id:ident),+) => {$(
        $(#[$attribute])?
        async fn $name(
            _first: Noisy<'_>,
            (_, _y, $id): (Noisy<'_>, Noisy<'_>, u8),
            mut plain: Noisy<'_>,
            Parts { mut named, .. }: Parts<'_>,
            [_, .., _z]: [Noisy<'_>; 3],
            hang: bool,
        ) -> Result<u8> {
            std::mem::swap(&mut plain, &mut named);
            if hang {
                std::future::pending::<()>().await;
            }
            Ok($id)
        }
    )+};
}
both_with_patterns!(plain_patterns id, locked_patterns #[distributed_lock(key = "d<id>", client = LOCKS, when = id == 1)] id);

#[tokio::test]
async fn the_unnamed_parts_of_a_pattern_drop_in_their_turn() {
    for hang in [false, true] {
        let log = RefCell::default();
        let new = |name| Noisy(name, &log, "d1");
        let parts = || Parts { named: new('e'), _rest: new('f') };
        let pair = || (new('b'), new('c'), 1);
        let list = || ['g', 'h', 'i'].map(new);
        plain_patterns(new('a'), pair(), new('d'), parts(), list(), hang).now_or_never();
        let expected = log.take().to_uppercase();
        locked_patterns(new('a'), pair(), new('d'), parts(), list(), hang).now_or_never();
        assert_eq!(log.take(), expected);
    }
}

#[tokio::test]
async fn send_is_kept_and_not_required() {
    #[distributed_lock(key = "s:<cell.get()>", client = LOCKS)]
    async fn send_but_not_sync(cell: Cell<u8>) -> Result<u8> {
        tokio::task::yield_now().await;
        Ok(cell.get())
    }
    #[distributed_lock(key = "s:<local>", client = LOCKS)]
    async fn not_send(local: Rc<u8>) -> Result<Rc<u8>> {
        tokio::task::yield_now().await;
        Ok(local)
    }
    fn shareable<T: Send + Sync + 'static>() {}
    shareable::<(Client, Guard, Lease, Lock, LockError)>();
    assert_eq!(tokio::spawn(send_but_not_sync(Cell::new(1))).await.unwrap().unwrap(), 1);
    assert_eq!(*not_send(Rc::new(2)).await.unwrap(), 2);
}

#[test]
fn the_future_grows_by_a_small_constant() {
    async fn plain() -> Result<u8> {
        let buffer = [1_u8; 8192];
        tokio::task::yield_now().await;
        Ok(std::hint::black_box(&buffer)[0])
    }
    #[distributed_lock(key = "z", client = LOCKS)]
    async fn locked() -> Result<u8> {
        plain().await
    }
    let growth = size_of_val(&locked()) - size_of_val(&plain());
    assert!(growth < 320, "{growth}");
}
