//! Members are replaced one by one. No shard has two workers, and none stays without one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::FutureExt;
use lockattr_tests::{Topology, eventually};
use tokio::sync::oneshot;

use crate::sides::{deploy, new_client, old_client};

const SHARDS: usize = 12;

/// For each shard: how many work on it, and how often that was more than one.
#[derive(Default)]
struct Workers {
    now: [AtomicU32; SHARDS],
    overlaps: AtomicU32,
}

impl Workers {
    async fn work(&self, shard: u32, asked_to_leave: impl Future<Output = ()>) {
        self.overlaps.fetch_add(self.now[shard as usize].fetch_add(1, SeqCst), SeqCst);
        asked_to_leave.await;
        self.now[shard as usize].fetch_sub(1, SeqCst);
    }

    async fn fill_every_shard(&self) {
        eventually!("each shard has a worker", self.now.iter().all(|now| now.load(SeqCst) == 1));
        assert_eq!(self.overlaps.load(SeqCst), 0);
    }
}

/// Gives a future that stops the member.
macro_rules! join {
    ($client:expr, $workers:expr) => {{
        let ((stop, stopped), workers) = (oneshot::channel::<()>(), $workers.clone());
        let run =
            tokio::spawn($client.shards("k", SHARDS as u32).run(stopped.map(drop), move |duty| {
                let workers = workers.clone();
                async move { workers.work(duty.shard(), duty.asked_to_leave()).await }
            }));
        async move {
            drop(stop);
            run.await.unwrap().unwrap();
        }
    }};
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_keep_one_worker_each() {
    for topology in [Topology::Single, Topology::Postgres] {
        let ((deployment, _), workers) = (deploy(topology).await, Arc::<Workers>::default());
        let old = [(); 3].map(|()| join!(old_client(&deployment), workers));
        workers.fill_every_shard().await;
        let mut new = Vec::new();
        for stop in old {
            new.push(join!(new_client(&deployment), workers));
            stop.await;
            workers.fill_every_shard().await;
        }
        for stop in new {
            workers.fill_every_shard().await;
            stop.await;
        }
    }
}
