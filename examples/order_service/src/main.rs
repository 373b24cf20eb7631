//! An HTTP service that takes multi-item orders, and can run as several instances.
//!
//! ```text
//! PUT  /stock/tea  10                                  sets the stock
//! GET  /stock/tea
//! POST /orders     {"items":[{"sku":"tea","qty":2}]}   201; 409 busy; 422 sold out; 503 no Redis
//! ```

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use lockattr::{Client, ErrorKind, LockError, distributed_lock};
use redis::Script;
use redis::aio::MultiplexedConnection;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Clone)]
struct App {
    locks: Client,
    /// Stands in for a database's pool.
    store: redis::Client,
}

#[derive(serde::Deserialize)]
struct Order {
    items: Vec<Item>,
}

#[derive(serde::Deserialize)]
struct Item {
    sku: String,
    qty: u32,
}

/// When a caller hangs up, axum drops this future. With `on_cancel = "finish"` an order that has
/// started still runs to its end. A lock can also be lost, so the store is fenced.
#[distributed_lock(
    key = "stock:<order.items[].sku>",
    client = app.locks,
    wait = "1s",
    on_cancel = "finish",
    guard = lock,
)]
async fn place_order(
    State(app): State<App>,
    Json(order): Json<Order>,
) -> Result<StatusCode, Failure> {
    let mut wanted = BTreeMap::<&str, u64>::new();
    for item in &order.items {
        *wanted.entry(&item.sku).or_default() += u64::from(item.qty);
    }
    let fence = lock.fence().await?;
    let mut changes = Vec::new();
    for (sku, qty) in wanted {
        let sold_out = || Failure(StatusCode::UNPROCESSABLE_ENTITY, format!("not enough {sku}"));
        changes.push((
            sku,
            app.read(sku, fence).await?.checked_sub(qty).ok_or_else(sold_out)?,
            qty,
        ));
    }
    app.commit(&changes, fence).await?;
    Ok(StatusCode::CREATED)
}

#[distributed_lock(key = "stock:<sku>", client = app.locks, wait = "1s", on_cancel = "finish", guard = lock)]
async fn set_stock(
    State(app): State<App>,
    Path(sku): Path<String>,
    Json(units): Json<u32>,
) -> Result<(), Failure> {
    app.commit(&[(&sku, units.into(), 0)], lock.fence().await?).await
}

async fn stock(State(app): State<App>, Path(sku): Path<String>) -> Result<Json<u64>, Failure> {
    Ok(Json(app.read(&sku, 0).await?))
}

impl App {
    async fn connect(&self) -> Result<MultiplexedConnection, Failure> {
        Ok(self.store.get_multiplexed_async_connection().await?)
    }

    /// Reads the units left, and shuts out writes with an older fencing token.
    async fn read(&self, sku: &str, fence: i64) -> Result<u64, Failure> {
        let script = Script::new(
            "if tonumber(ARGV[1]) > tonumber(redis.call('hget', KEYS[1], 'fence') or 0) then
               redis.call('hset', KEYS[1], 'fence', ARGV[1])
             end
             return redis.call('hget', KEYS[1], 'units') or 0",
        );
        Ok(script
            .key(format!("item:{sku}"))
            .arg(fence)
            .invoke_async(&mut self.connect().await?)
            .await?)
    }

    /// Writes every item's units left and units sold, or none.
    async fn commit(&self, changes: &[(&str, u64, u64)], fence: i64) -> Result<(), Failure> {
        let script = Script::new(
            "for _, item in ipairs(KEYS) do
               if tonumber(ARGV[1]) < tonumber(redis.call('hget', item, 'fence') or 0) then return 0 end
             end
             for i, item in ipairs(KEYS) do
               redis.call('hset', item, 'fence', ARGV[1], 'units', ARGV[2 * i])
               redis.call('hincrby', item, 'sold', ARGV[2 * i + 1])
             end
             return 1",
        );
        let mut call = script.arg(fence);
        for (sku, left, sold) in changes {
            call.key(format!("item:{sku}")).arg(left).arg(sold);
        }
        let written: bool = call.invoke_async(&mut self.connect().await?).await?;
        written
            .then_some(())
            .ok_or_else(|| Failure(StatusCode::CONFLICT, "a later order got there first".into()))
    }
}

struct Failure(StatusCode, String);

impl From<LockError> for Failure {
    fn from(error: LockError) -> Self {
        // The message names hosts and processes, so it goes to the log and not to the caller.
        eprintln!("{error}");
        let (status, text) = match error.kind() {
            ErrorKind::Busy => (StatusCode::CONFLICT, "an item is busy; try again"),
            ErrorKind::Unavailable => {
                (StatusCode::SERVICE_UNAVAILABLE, "the locks are unavailable")
            }
            ErrorKind::InvalidInput => {
                (StatusCode::BAD_REQUEST, "no items, too many, or too long a name")
            }
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "the order may or may not have been placed"),
        };
        Self(status, text.into())
    }
}

impl From<redis::RedisError> for Failure {
    fn from(error: redis::RedisError) -> Self {
        eprintln!("{error}");
        Self(StatusCode::SERVICE_UNAVAILABLE, "the store is unavailable".into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

#[derive(Parser)]
struct Args {
    /// A Redis server for both the locks and the stock.
    #[arg(long, env = "LOCKATTR_URL", hide_env_values = true)]
    url: String,
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: std::net::SocketAddr,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let locks = Client::open(&args.url)?;
    locks.ping().await?;
    let app = App { locks: locks.clone(), store: redis::Client::open(args.url)? };
    let routes = Router::new()
        .route("/orders", post(place_order))
        .route("/stock/{sku}", get(stock).put(set_stock));

    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async move {
        tokio::select! { _ = tokio::signal::ctrl_c() => {}, _ = terminate.recv() => {} }
    };
    let listener = tokio::net::TcpListener::bind(args.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, routes.with_state(app)).with_graceful_shutdown(stop).await?;
    locks.shutdown().await;
    Ok(())
}
