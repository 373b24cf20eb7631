//! The real store and its SQL on a real server, for `backend/model_test.rs`.
//!
//! The SQL is as it ships. The search path gives it the model's `clock_timestamp()`, not the server's.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use tokio_postgres::{AsyncMessage, Client, NoTls};

use super::{Postgres, SCHEMA, wire};
use crate::backend::model_test::{CLIENTS, EPOCH, Machine, Snapshot};
use crate::backend::remote::store::{Attempt, Batch, Holding, Report, Store};
use crate::backend::{Pending, Settings};
use crate::env;
use crate::types::info::LockInfo;
use crate::types::key::Key;
use crate::types::options::Terms;
use crate::types::time::millis;
use crate::types::token::{Identity, Mint, Token};

/// Half a millisecond keeps the time clear of the rounding in `date_part`.
const CLOCK: &str = "CREATE SCHEMA model; CREATE SEQUENCE model.millis;
    CREATE FUNCTION model.clock_timestamp() RETURNS timestamptz LANGUAGE sql AS
    $$ SELECT to_timestamp((pg_sequence_last_value('model.millis') + 0.5) / 1000) $$;
    ALTER DATABASE postgres SET search_path = model, pg_catalog";

/// Sweeps come by the real clock, so they would make a seed's outcome depend on the machine's speed.
const NO_SWEEPS: &str = "SELECT pg_advisory_lock(hashtext('lockattr sweep'))";

/// The client that sends a request whose sender does not matter.
const ANY: usize = 0;

pub(in crate::backend) struct Sql {
    /// One for each of the model's clients.
    stores: Vec<Postgres>,
    observer: Arc<Client>,
    notifications: Receiver<String>,
    key: Key,
    elapsed: u64,
    /// By serial, to claim a hand-off with.
    asked: BTreeMap<u64, (Token, Terms)>,
}

impl Sql {
    /// Once for each server.
    pub(in crate::backend) fn install(server: &lockattr_tests::Postgres) {
        server.query(CLOCK);
        server.query(SCHEMA);
    }

    /// It starts from empty tables, since the clock goes back to its start.
    pub(in crate::backend) fn new(server: &lockattr_tests::Postgres, key: &str) -> Self {
        let open = |client: &str| {
            let url = format!("{}?sslmode=disable&io_timeout=60&connect_timeout=60", server.url());
            let mint = Mint::new(Identity { client: client.into(), ..env::identity() });
            Postgres::new(&mut Settings::new(vec![url], false), &mint, Arc::default()).unwrap()
        };
        let (url, (notify, notifications)) = (server.url(), channel());
        let observer = env::block_on(async move {
            let (client, mut socket) = tokio_postgres::connect(&url, NoTls).await.unwrap();
            env::spawn_background(async move {
                while let Some(Ok(message)) = poll_fn(|cx| socket.poll_message(cx)).await {
                    if let AsyncMessage::Notification(news) = message {
                        drop(notify.send(news.payload().to_owned()));
                    }
                }
            });
            Ok(Arc::new(client))
        });
        let mut sql = Self {
            stores: CLIENTS.map(open).into(),
            observer: observer.unwrap(),
            notifications,
            key: key.into(),
            elapsed: 0,
            asked: BTreeMap::new(),
        };
        let listen = CLIENTS.map(|client| format!("LISTEN lockattr_{client}")).join("; ");
        sql.observe(format!(
            "{NO_SWEEPS}; {listen}; TRUNCATE lockattr.locks, lockattr.holders, lockattr.waiters, lockattr.clients"
        ));
        sql.set_clock(0);
        sql
    }

    /// The number of rows that the last statement gave. Notifications that were due arrive before it.
    fn observe(&self, sql: String) -> u64 {
        let observer = self.observer.clone();
        let messages = env::block_on(async move { Ok(observer.simple_query(&sql).await) });
        match messages.unwrap().unwrap().pop() {
            Some(tokio_postgres::SimpleQueryMessage::CommandComplete(rows)) => rows,
            other => panic!("{other:?}"),
        }
    }

    /// From the background thread, since only a client that listens there is sent wake-ups.
    fn ask<T: Send + 'static>(
        &self,
        client: usize,
        request: impl FnOnce(&Postgres, Key) -> Pending<T> + Send + 'static,
    ) -> T {
        let (store, key) = (self.stores[client].clone(), self.key.clone());
        env::block_on(async move { request(&store, key).await }).unwrap()
    }
}

impl Machine for Sql {
    fn set_clock(&mut self, elapsed: u64) {
        self.elapsed = elapsed;
        self.observe(format!("SELECT setval('model.millis', {})", EPOCH + elapsed));
    }

    fn try_lock(&mut self, client: usize, token: &Token, terms: Terms) -> bool {
        let token = token.clone();
        let seize = move |store: &Postgres, key| store.try_lock(&key, &token, terms).reply;
        matches!(self.ask(client, seize), Attempt::Granted)
    }

    fn exchange(&mut self, client: usize, batch: &Batch) -> Report {
        let asked = batch.asks.iter().map(|ask| (ask.token.serial, (ask.token.clone(), ask.terms)));
        self.asked.extend(asked);
        let batch = batch.clone();
        self.ask(client, move |store, key| store.exchange(&key, &batch).reply)
    }

    fn renew(&mut self, token: &Token, terms: Terms, remark: Option<&str>, bulk: bool) -> bool {
        let (token, remark) = (token.clone(), remark.map(String::from));
        self.ask(ANY, move |store, key| {
            store.renew(
                // The shortcut leaves others that have expired to the next request, so a shared key goes without it.
                &Holding { key, token, is_alone: bulk || terms.limit.0 > 1 },
                terms.ttl,
                remark.as_deref(),
                None,
            )
        })
    }

    fn release(&mut self, client: usize, token: &Token, keep: u64, bulk: bool) -> bool {
        let token = token.clone();
        self.ask(client, move |store, key| {
            store.release(&Holding { key, token, is_alone: !bulk }, Duration::from_millis(keep))
        })
    }

    fn transfer(&mut self, from: &Token, to: &Token, terms: Terms) -> bool {
        let (from, token) = (from.clone(), to.clone());
        self.ask(ANY, move |store, key| {
            store.transfer(&from, &Holding { key, token, is_alone: false }, terms).reply
        })
    }

    fn force(&mut self) -> bool {
        self.ask(ANY, |store, key| store.force_release(&key))
    }

    /// A notification promises no time, so each is claimed by a renewal, as a client does.
    fn wake_ups(&mut self) -> Vec<(usize, u64)> {
        self.observe("SELECT".into());
        let payloads: Vec<String> = self.notifications.try_iter().collect();
        let claim = |payload: &String| {
            let (serial, key) = wire::hand_off(payload).unwrap();
            let (token, terms) = self.asked[&serial].clone();
            assert!(key == self.key && self.renew(&token, terms, None, false), "{payload}");
            (serial as usize, self.elapsed + millis(terms.ttl))
        };
        payloads.iter().map(claim).collect()
    }

    fn snapshot(&mut self) -> Snapshot {
        let info = self.ask(ANY, |store, key| store.inspect(&key));
        let rows = "SELECT FROM lockattr.locks UNION ALL SELECT FROM lockattr.holders \
            UNION ALL SELECT FROM lockattr.waiters LIMIT 1";
        Snapshot::of(&info.unwrap_or_else(LockInfo::free), self.observe(rows.into()) > 0)
    }
}
