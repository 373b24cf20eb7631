//! A backend whose delays and failures a test writes, for calls on a paused clock. Memory keeps the locks.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::{Core, Defaults, Options, Request};
use crate::backend::{
    Abandoned, Backend, Bid, Boards, Claim, Description, Fence, Grant, Pending, Queries,
    ReleaseOptions, RollCall, Settings, in_memory,
};
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::info::LockInfo;
use crate::types::key::{Key, Prefix};
use crate::types::locked;
use crate::types::options::{Limit, Terms, Wait};
use crate::types::telemetry::Site;
use crate::types::token::{Mint, Token};

pub(super) const IO_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const NEVER: u64 = 1 << 32;

/// From a request's text: how many ms it takes, and how it fails.
type Script = dyn Fn(&str) -> (u64, Option<ErrorKind>) + Send + Sync;

/// One client's view of the store.
#[derive(Clone)]
pub(super) struct Scripted {
    locks: Arc<dyn Backend>,
    boards: Arc<Mutex<BTreeMap<Key, Arc<str>>>>,
    script: Arc<Script>,
    log: Arc<Mutex<Vec<(u128, String)>>>,
    zero: Instant,
}

impl Scripted {
    pub(super) fn new(
        script: impl Fn(&str) -> (u64, Option<ErrorKind>) + Send + Sync + 'static,
    ) -> Self {
        let (locks, script) = (in_memory(&Settings::new(Vec::new(), false)), Arc::new(script));
        Self { locks, boards: Arc::default(), script, log: Arc::default(), zero: Instant::now() }
    }

    /// A client of the same store, which answers it at once.
    pub(super) fn rival(&self) -> Self {
        Self { script: Arc::new(|_| (0, None)), log: Arc::default(), ..self.clone() }
    }

    pub(super) fn core(&self) -> Arc<Core> {
        let defaults = Defaults { ttl: Duration::from_secs(24), wait: IO_TIMEOUT };
        let mint = Arc::new(Mint::new(env::identity()));
        Arc::new(Core::new(Arc::new(self.clone()), Prefix::default(), mint, defaults))
    }

    /// The requests so far that start with `verb`, each with its time in ms.
    pub(super) fn asked(&self, verb: &str) -> (Vec<u128>, Vec<String>) {
        locked(&self.log).iter().filter(|(_, text)| text.starts_with(verb)).cloned().unzip()
    }

    fn ask(&self, text: String) -> Pending<()> {
        let (delay, failure) = (self.script)(&text);
        locked(&self.log).push((self.zero.elapsed().as_millis(), text));
        Box::pin(async move {
            if delay > 0 {
                sleep(Duration::from_millis(delay)).await;
            }
            failure.map_or(Ok(()), |kind| Err(LockError::new(kind, "as scripted")))
        })
    }
}

pub(super) fn request(core: &Arc<Core>, keys: &[&str], set: impl FnOnce(&mut Options)) -> Request {
    let mut options = Options::new(Site::BUILDER, keys.iter().map(|key| (*key).into()).collect());
    set(&mut options);
    options.check(Ok(core.clone())).unwrap()
}

struct ScriptedClaim(Scripted, Box<dyn Claim>, Key);

impl Claim for ScriptedClaim {
    fn token(&self) -> &Token {
        self.1.token()
    }

    fn extend(&self, terms: Terms, until: Option<Instant>) -> Pending<bool> {
        let (asked, extended) =
            (self.0.ask(format!("extend {:?} {}", terms.ttl, self.2)), self.1.extend(terms, until));
        Box::pin(async { asked.await.and(extended.await) })
    }

    fn release(self: Box<Self>, options: ReleaseOptions) -> Pending<bool> {
        let (asked, released) = (self.0.ask("release".into()), self.1.release(options));
        Box::pin(async { asked.await.and(released.await) })
    }

    fn abandon(self: Box<Self>, options: ReleaseOptions, reason: Abandoned) {
        self.1.abandon(options, reason);
    }
}

impl Backend for Scripted {
    fn admit(&self, _: Limit) -> Result<()> {
        Ok(())
    }

    /// Its text is `bid KEY`, then any of `once`, `batched`, `delayed` and `unbounded`.
    fn acquire(self: Arc<Self>, bid: Bid) -> Pending<Grant> {
        let marks = [
            (bid.wait == Wait::Never, " once"),
            (bid.is_batched, " batched"),
            (bid.delayed_by.is_some(), " delayed"),
            (bid.deadline.is_none(), " unbounded"),
        ];
        let marks: String = marks.into_iter().filter(|mark| mark.0).map(|mark| mark.1).collect();
        let (asked, ttl) = (self.ask(format!("bid {}{marks}", bid.key)), bid.terms.ttl);
        Box::pin(async move {
            asked.await?;
            let key = bid.key.clone();
            let grant = self.locks.clone().acquire(bid).await?;
            let claim = Box::new(ScriptedClaim((*self).clone(), grant.claim, key));
            Ok(Grant { claim, until: Some(Instant::now() + ttl), ..grant })
        })
    }

    fn take_over(self: Arc<Self>, bid: Bid, from: Token) -> Pending<Option<Grant>> {
        drop(self.ask(format!("transfer {}", bid.key)));
        self.locks.clone().take_over(bid, from)
    }

    fn revoke_kept(
        self: Arc<Self>,
        key: &Key,
        token: Token,
        span: Duration,
        keep_until: Option<Instant>,
    ) {
        self.locks.clone().revoke_kept(key, token, span, keep_until);
    }

    fn deadline(&self, from: Instant, terms: Terms) -> Option<Instant> {
        Some(from + terms.ttl)
    }

    fn roll_call(&self) -> &Arc<RollCall> {
        self.locks.roll_call()
    }

    fn io_timeout(&self) -> Option<Duration> {
        Some(IO_TIMEOUT)
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        tokio::spawn(task);
    }

    fn queries(&self) -> &dyn Queries {
        self
    }

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        let (asked, locks, key) =
            (self.ask(format!("inspect {key}")), self.locks.clone(), key.clone());
        Box::pin(async move { asked.await.and(locks.inspect(&key).await) })
    }

    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool> {
        self.locks.force_release(key, only)
    }

    fn ping(self: Arc<Self>) -> Pending<()> {
        self.ask("ping".into())
    }

    fn is_settled(&self) -> bool {
        true
    }
}

impl Queries for Scripted {
    fn draw_fence(&self, holdings: &[(Key, Token)]) -> Pending<Fence> {
        let keys: Vec<_> = holdings.iter().map(|(key, _)| &**key).collect();
        drop(self.ask(format!("fence {}", keys.join(" "))));
        self.locks.queries().draw_fence(holdings)
    }

    fn keys(&self, start: &str) -> Pending<Vec<Key>> {
        self.locks.queries().keys(start)
    }

    fn boards(&self) -> Option<&dyn Boards> {
        Some(self)
    }

    fn describe(&self) -> Pending<Vec<Description>> {
        self.locks.queries().describe()
    }
}

/// These never expire, so a board that is no longer written stays as it was.
impl Boards for Scripted {
    fn post(&self, name: &Key, text: &Arc<str>, _: Duration) -> Pending<()> {
        let (asked, boards, board) =
            (self.ask(format!("post {text}")), self.boards.clone(), (name.clone(), text.clone()));
        Box::pin(async move { asked.await.map(|()| locked(&boards).extend([board])) })
    }

    fn read(&self, name: &Key) -> Pending<Option<String>> {
        drop(self.ask("read".into()));
        Box::pin(ready(Ok(locked(&self.boards).get(name).map(|text| text.to_string()))))
    }

    fn names(&self, _: &str) -> Pending<Vec<Key>> {
        Box::pin(ready(Ok(locked(&self.boards).keys().cloned().collect())))
    }
}
