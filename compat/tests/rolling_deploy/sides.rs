//! The released library and today's behind one face.

use std::time::Duration;

use futures_util::future::BoxFuture;
use lockattr::Client;
use lockattr_tests::{Deployment, Topology, eventually, ms, soon};

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Write,
    Read,
    Permits(u32),
    /// The key `k:0`, as the only segment of `k`.
    Segment,
    /// `k:0` and another key.
    Several,
    MinHold,
}

/// A guard of either library.
pub struct Held {
    pub fence: Box<dyn Fn() -> BoxFuture<'static, i64> + Send + Sync>,
    pub release: BoxFuture<'static, ()>,
}

/// Takes `k:0`. `None` if it is busy.
pub type Side = Box<dyn Fn(Kind, Duration) -> BoxFuture<'static, Option<Held>> + Send + Sync>;

macro_rules! side {
    ($library:ident, $topology:expr, $urls:expr) => {{
        let urls = $urls;
        let builder = match $topology {
            Topology::Quorum => $library::Client::quorum_builder(&urls),
            Topology::Redisson => {
                $library::Client::builder(&urls[0]).protocol($library::Protocol::Redisson)
            }
            _ => $library::Client::builder(&urls[0]),
        };
        let client = builder.build().unwrap();
        Box::new(move |kind, wait| {
            let lock = match kind {
                Kind::Write => client.lock("k:0"),
                Kind::Read => client.lock("k:0").read(),
                Kind::Permits(permits) => client.lock("k:0").permits(permits),
                Kind::Segment => client.lock("k").segments([0]),
                Kind::Several => client.lock_all(["j", "k:0"]),
                Kind::MinHold => client.lock("k:0").min_hold(ms(1500)),
            };
            Box::pin(async move {
                let guard = match lock.wait(wait).retry(ms(20)).acquire().await {
                    Err(error) if error.kind() == $library::ErrorKind::Busy => return None,
                    guard => guard.unwrap(),
                };
                let lease = guard.clone();
                let fence = Box::new(move || {
                    let lease = lease.clone();
                    Box::pin(async move { lease.fence().await.unwrap() }) as BoxFuture<_>
                });
                Some(Held { fence, release: Box::pin(async { guard.release().await.unwrap() }) })
            }) as BoxFuture<_>
        }) as Side
    }};
}

pub fn old_side(deployment: &Deployment) -> Side {
    side!(released, deployment.topology(), deployment.urls())
}

pub fn new_side(deployment: &Deployment) -> Side {
    side!(lockattr, deployment.topology(), upgraded_urls(deployment))
}

pub fn old_client(deployment: &Deployment) -> released::Client {
    released::Client::open(&deployment.urls()[0]).unwrap()
}

pub fn new_client(deployment: &Deployment) -> Client {
    deployment.topology().builder(&upgraded_urls(deployment)).build().unwrap()
}

/// The upgrade's one step is to ask for the empty prefix, wherever the default has changed.
fn upgraded_urls(deployment: &Deployment) -> Vec<String> {
    match deployment.topology() {
        Topology::Postgres | Topology::Redisson => deployment.urls(),
        _ => deployment.urls().iter().map(|url| format!("{url}?prefix=")).collect(),
    }
}

/// The released side and today's. The released one is first to use the server, as in a real deploy.
pub async fn deploy(topology: Topology) -> (Deployment, [Side; 2]) {
    println!("{topology:?}");
    let deployment = Deployment::start(topology);
    let old = old_side(&deployment);
    take(&old, Kind::Write).await.release.await;
    let new = new_side(&deployment);
    take(&new, Kind::Write).await.release.await;
    (deployment, [old, new])
}

pub async fn take(side: &Side, kind: Kind) -> Held {
    soon(side(kind, Duration::MAX)).await.unwrap()
}

pub async fn leaves_nothing(deployment: &Deployment) {
    let is_clean =
        || deployment.servers().iter().all(|server| !server.keys().contains(&"k:0".into()));
    let client = new_client(deployment);
    eventually!("the key is gone", is_clean() && client.inspect("k:0").await.unwrap().is_none());
}
