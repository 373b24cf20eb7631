//! The real store and its SQL on a real server, for `backend/model_test.rs`.
//!
//! The SQL is as it ships. The search path gives it the model's `clock_timestamp()`, not the server's.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use tokio_postgres::{AsyncMessage, Client, NoTls};

use super::{Postgres, SCHEMA};
use crate::backend::model_test::{CLIENTS, EPOCH, Machine};
use crate::backend::remote::store::{Attempt, Batch, Holding, Report, Store};
use crate::backend::{Pending, Settings};
use crate::env;
use crate::types::info::LockInfo;
use crate::types::key::Key;
use crate::types::options::Terms;
use crate::types::token::{Identity, Mint, Token};

/// A few µs keep the time clear of the rounding in `date_part`.
const CLOCK: &str = "CREATE SCHEMA model; CREATE SEQUENCE model.millis;
    CREATE FUNCTION model.clock_timestamp() RETURNS timestamptz LANGUAGE sql AS
    $$ SELECT 'epoch'::timestamptz + pg_sequence_last_value('model.millis') / 1000 * interval '1 s'
        + (pg_sequence_last_value('model.millis') % 1000 * 1000 + 5) * interval '1 us' $$;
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
                        drop(notify.send(news.channel().to_owned()));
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
    fn grants_tickets(&self) -> bool {
        false
    }

    fn set_clock(&mut self, elapsed: u64) {
        self.observe(format!("SELECT setval('model.millis', {})", EPOCH + elapsed));
    }

    fn try_lock(&mut self, client: usize, token: &Token, terms: Terms) -> bool {
        let token = token.clone();
        let seize = move |store: &Postgres, key| store.try_lock(&key, &token, terms).reply;
        matches!(self.ask(client, seize), Attempt::Granted)
    }

    fn exchange(&mut self, client: usize, batch: &Batch) -> Report {
        let batch = batch.clone();
        self.ask(client, move |store, key| store.exchange(&key, &batch).reply)
    }

    fn renew(&mut self, token: &Token, ttl: u64) -> bool {
        let (token, ttl) = (token.clone(), Duration::from_millis(ttl));
        self.ask(ANY, move |store, key| {
            // The shortcut would leave what has expired to the next request.
            store.renew(&Holding { key, token, is_alone: true }, ttl, None)
        })
    }

    fn release(&mut self, token: &Token, keep: u64) -> bool {
        let (token, keep) = (token.clone(), Duration::from_millis(keep));
        let is_alone = token.serial.is_multiple_of(2);
        self.ask(ANY, move |store, key| store.release(&Holding { key, token, is_alone }, keep))
    }

    fn transfer(&mut self, from: &Token, to: &Token, terms: Terms) -> bool {
        let (from, token) = (from.clone(), to.clone());
        self.ask(ANY, move |store, key| {
            store.transfer(&from, &Holding { key, token, is_alone: false }, terms).reply
        })
    }

    fn force(&mut self, only: Option<&str>) -> bool {
        let only = only.map(str::to_owned);
        self.ask(ANY, move |store, key| store.force_release(&key, only.as_deref()))
    }

    fn wake_ups(&mut self) -> BTreeSet<usize> {
        self.observe("SELECT".into());
        let client = |channel: String| CLIENTS.iter().position(|id| channel.ends_with(id)).unwrap();
        self.notifications.try_iter().map(client).collect()
    }

    fn inspect(&mut self) -> Option<LockInfo> {
        self.ask(ANY, |store, key| store.inspect(&key))
    }

    fn is_stored(&mut self) -> bool {
        let rows = "SELECT FROM lockattr.locks UNION ALL SELECT FROM lockattr.holders \
            UNION ALL SELECT FROM lockattr.waiters LIMIT 1";
        self.observe(rows.into()) > 0
    }
}
