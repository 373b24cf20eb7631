//! Boards, as plain strings with an expiry.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use redis::Value;

use super::transport::{Net, Request, parse};
use crate::backend::{Boards, Pending};
use crate::types::key::Key;
use crate::types::time::millis;

impl Boards for Net {
    fn post(&self, name: &Key, text: &Arc<str>, ttl: Duration) -> Pending<()> {
        let request = Request::command("SET", name).arg(text).arg("PX").arg(millis(ttl));
        Box::pin(
            self.send(request.expecting(|reply| *reply == Value::Okay))
                .map(|reply| reply.map(drop)),
        )
    }

    fn read(&self, name: &Key) -> Pending<Option<String>> {
        let request = Request::command("GET", name)
            .expecting(|reply| matches!(reply, Value::BulkString(_) | Value::Nil));
        Box::pin(self.send(request).map(|reply| parse(reply?.value)))
    }

    fn names(&self, start: &str) -> Pending<Vec<Key>> {
        let (net, start) = (self.clone(), start.to_owned());
        Box::pin(async move {
            let (mut names, mut scan) = (Vec::new(), net.scan(&start, Some("string")).await?);
            while let Some(page) = scan.next_page().await? {
                names.extend(page);
            }
            Ok(names)
        })
    }
}
