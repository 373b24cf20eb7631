//! One connection: what it finds out about the server, and one statement at a time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{BoxFuture, join, try_join};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Error, Statement};

use super::dial::{Dialed, Login, NAME_MARK};
use super::failure::failure;
use super::fences::{self, RUN_AND_READ};
use super::server::Server;
use super::shortcut::Shortcut;
use super::wire::{self, Requests};
use super::{pooler, schema, transaction};
use crate::backend::remote::Lines;
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::key::Key;

const RUN: &str = "SELECT lockattr.run_batch($1, $2, $3, $4, $5)";
const RUN_TYPES: [Type; 5] =
    [Type::TEXT, Type::BOOL, Type::BYTEA_ARRAY, Type::TEXT_ARRAY, Type::INT4];

/// A pooler applies the application's name with `SET`, so only without one is its source the client.
/// The name starts with a mark, which no pooler's own setting has, and that is taken off here.
///
/// A commit that waits for a standby keeps its backend even once we hang up, so to send more then
/// would use up the server's connections.
const HELLO: &str = "SELECT
    current_setting('transaction_read_only') = 'on',
    current_setting('transaction_isolation') <> 'read committed',
    source <> 'client' OR NOT starts_with(setting, $1),
    EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND datname = current_database()
        AND query ~ 'lockattr[.](run|locks)' AND query_start < now() - $3 * interval '1 second'),
    CASE WHEN starts_with(setting, $1) THEN set_config(name, $2 || substr(setting, length($1 || $2) + 1), false) END
    FROM pg_settings WHERE name = 'application_name'";

pub(super) struct Connection {
    server: Arc<Server>,
    client: Client,
    /// It ends with the connection, and gives the reason.
    driver: BoxFuture<'static, String>,
    /// Behind a pooler, nothing can be prepared.
    prepared: Option<(Statement, Shortcut)>,
    /// The statements for fences, which are prepared at their first use.
    drawing: Option<(Statement, Statement)>,
    /// The role's own isolation would show a statement the locks as they were when it began.
    is_isolated: bool,
    listening: Option<Listening>,
    retires_at: Instant,
    _login: Login,
}

/// Wake-ups may be lost when a connection that listens for them ends.
struct Listening(Arc<Lines>);

impl Drop for Listening {
    fn drop(&mut self) {
        self.0.unsubscribed();
    }
}

impl Connection {
    pub(super) async fn open(server: &Arc<Server>, host: usize) -> Result<Self> {
        let Dialed { client, mut socket, login } = server.dialer.dial(host).await?;
        let (lines, trial) = (server.lines.clone(), Arc::new(Notify::new()));
        let heard = trial.clone();
        let driver = Box::pin(async move {
            loop {
                match socket.next().await {
                    Some(Ok(AsyncMessage::Notification(news))) if news.payload().is_empty() => {
                        heard.notify_one();
                    }
                    Some(Ok(AsyncMessage::Notification(news))) => {
                        wire::wake_up(news.payload()).inspect(|key| lines.wake(key));
                    }
                    // A commit whose wait for a standby is cancelled succeeds, with only this to show for it.
                    Some(Ok(AsyncMessage::Notice(notice)))
                        if notice.file() == Some("syncrep.c") =>
                    {
                        break notice.message().into();
                    }
                    Some(Ok(_)) => {}
                    Some(Err(error)) => break failure(error).explanation(),
                    None => break "the connection closed".into(),
                }
            }
        });
        let retires_at = Instant::now() + env::jitter(server.connection_age);
        let server = server.clone();
        let mut connection = Self {
            server,
            client,
            driver,
            prepared: None,
            drawing: None,
            is_isolated: false,
            listening: None,
            retires_at,
            _login: login,
        };
        let name = connection.server.dialer.name(host);
        let greeted = async {
            connection.greet().await?;
            if env::is_background() { connection.listen(host, &trial).await } else { Ok(()) }
        };
        greeted.await.map_err(|error| error.privately(name))?;
        Ok(connection)
    }

    async fn greet(&mut self) -> Result<()> {
        let Self { server, client, driver, .. } = self;
        let (application, patience) =
            (server.dialer.application(), server.io_timeout.as_secs_f64());
        let hello = [
            (&NAME_MARK as _, Type::TEXT),
            (&application as _, Type::TEXT),
            (&patience as _, Type::FLOAT8),
        ];
        let hello = drive(driver, client.query_typed_one(HELLO, &hello)).await?;
        let [is_read_only, is_isolated, is_pooled, is_stalled] =
            [0, 1, 2, 3].map(|at| hello.try_get(at).unwrap_or(true));
        if is_read_only {
            return Err(LockError::unavailable("it is read-only"));
        }
        if is_stalled {
            return Err(LockError::unavailable(
                "its commits are waiting for a synchronous standby",
            ));
        }
        server.is_pooled.store(is_pooled, Relaxed);
        let prepared = schema::prepare(client, server.installs_schema, server.connect_timeout);
        drive(driver, prepared.map(Ok)).await??;
        self.is_isolated = is_isolated && is_pooled;
        if !is_pooled {
            let both = try_join(client.prepare_typed(RUN, &RUN_TYPES), Shortcut::prepare(client));
            self.prepared = Some(drive(driver, both).await?);
        }
        Ok(())
    }

    /// Asks for wake-ups, unless a pooler would drop them. `trial` is told of an empty notification.
    async fn listen(&mut self, host: usize, trial: &Notify) -> Result<()> {
        let Self { server, client, driver, prepared, .. } = self;
        let channel = format!("lockattr_{}", server.client);
        if prepared.is_none() && server.pooler_notifies.get().is_none() {
            let tried = pooler::notifies(server, host, client, &channel, trial);
            let notifies = drive(driver, tried).await?;
            server.pooler_notifies.get_or_init(|| notifies);
        }
        if prepared.is_none() && server.pooler_notifies.get() == Some(&false) {
            return Ok(());
        }
        drive(driver, client.batch_execute(&format!("LISTEN {channel}"))).await?;
        self.listening = Some(Listening(server.lines.clone()));
        Ok(())
    }

    /// When a new connection should take its place.
    pub(super) fn retires_at(&self) -> Instant {
        self.retires_at
    }

    /// An answer for each request, once their commit is confirmed.
    pub(super) async fn run(&mut self, requests: Requests) -> Result<Vec<String>> {
        let Self { server, client, driver, prepared, drawing, is_isolated, listening, .. } = self;
        let Requests { mut keys, mut texts, mut patient, fences, checks_in, is_alone } = requests;
        let work = async {
            if let (true, Some((_, shortcut))) = (is_alone, &*prepared)
                && let Some(answer) = shortcut.answer(client, keys[0].as_bytes(), &texts[0]).await?
            {
                return Ok(vec![answer]);
            }
            let (count, (fences, is_patient)) = (fences.0.len(), fences);
            if count > 0 {
                // These requests insert and delete a row that nobody else wants, so that the commit goes to disk.
                let key = Key::from(format!("lockattr:fence:{}", env::random()));
                keys.splice(..0, [key.clone(), key]);
                texts.splice(..0, fences::WRITES.map(String::from));
                patient += fences::WRITES.len();
            }
            let patient = i32::try_from(patient).unwrap_or(i32::MAX);
            let keys: Vec<_> = keys.iter().map(|key| key.as_bytes()).collect();
            let (asker, listens) = (&*server.client, checks_in.then_some(listening.is_some()));
            let held = fences.iter().flatten().map(|(key, token)| (key.as_bytes(), &*token.text));
            let (held_keys, tokens): (Vec<_>, Vec<_>) = held.unzip();
            let values: [&(dyn ToSql + Sync); 7] =
                [&asker, &listens, &keys, &texts, &patient, &held_keys, &tokens];
            let values = &values[..if count == 0 { RUN_TYPES.len() } else { values.len() }];
            if let (0, Some((run, _))) = (count, &*prepared) {
                return client.query_one(run, values).await?.try_get(0);
            }
            if prepared.is_some() {
                let statements = match drawing.take() {
                    Some(statements) => statements,
                    None => fences::prepare(client, &RUN_TYPES).await?,
                };
                let (draw, run) = &*drawing.insert(statements);
                let draw = fences::draw(client, Some(draw), count, is_patient);
                let (drawn, row) = join(draw, client.query_one(run, values)).await;
                return fences::answers(drawn, &row?, &fences);
            }
            let types = RUN_TYPES.into_iter().chain(fences::HELD_TYPES);
            let typed: Vec<_> = values.iter().copied().zip(types).collect();
            let run =
                |sql| read_committed(client, *is_isolated, client.query_typed_one(sql, &typed));
            if count == 0 {
                return run(RUN).await?.try_get(0);
            }
            let draw = fences::draw(client, None, count, is_patient);
            let drawn = transaction::run(client, draw).await?;
            fences::answers(drawn, &run(RUN_AND_READ).await?, &fences)
        };
        naming(server, drive(driver, work).await)
    }

    /// True if there is more to clear away.
    pub(super) async fn sweep(&mut self) -> Result<bool> {
        let Self { server, client, driver, is_isolated, .. } = self;
        let sweep = read_committed(
            client,
            *is_isolated,
            client.query_typed_one("SELECT lockattr.sweep_expired()", &[]),
        );
        naming(server, drive(driver, sweep).await)?.try_get(0).map_err(failure)
    }

    /// Receives wake-ups until the connection ends.
    pub(super) async fn idle(&mut self) {
        (&mut self.driver).await;
    }

    /// Says goodbye if that takes no waiting, so that the server logs no broken connection.
    pub(super) fn close(self) {
        drop(self.client);
        self.driver.now_or_never();
    }
}

async fn read_committed<T>(
    client: &Client,
    is_isolated: bool,
    query: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    if is_isolated { transaction::run(client, query).await? } else { query.await }
}

fn naming<T>(server: &Server, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| error.privately(server.name()))
}

/// After an error the driver may have ended, so the connection must be dropped.
async fn drive<T>(
    driver: &mut BoxFuture<'static, String>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T> {
    tokio::select! {
        biased;
        outcome = work => outcome.map_err(failure),
        cause = driver => Err(LockError::unavailable("the connection ended").privately(cause)),
    }
}
