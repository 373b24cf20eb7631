//! One statement in a transaction of its own, in one round trip.
//!
//! Some poolers give the backend away as soon as it is idle, and drop the replies to whatever was sent behind.
//! The driver reports an error before its statement has ended, so what is sent next could be lost in that way.
//! A statement whose failure leaves the connection in use must therefore run here, where the commit is awaited.

use futures_util::future::join3;
use tokio_postgres::{Client, Error};

/// A client that freezes half-way must not keep its rows locked.
const BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '2s'";

/// The SQL comment lets a new connection tell a stalled commit of this library from other programs' commits.
const COMMIT: &str = "/* lockattr.run_batch */ COMMIT";

/// The outer error is the commit's, after which the connection must be dropped.
pub(super) async fn run<T>(
    client: &Client,
    statement: impl Future<Output = Result<T, Error>>,
) -> Result<Result<T, Error>, Error> {
    let (begun, outcome, committed) =
        join3(client.batch_execute(BEGIN), statement, client.batch_execute(COMMIT)).await;
    committed.map(|()| begun.and(outcome))
}
