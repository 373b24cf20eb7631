//! Members of a role in one process, with a record of who works on what.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use lockattr::{Duty, LockError, Role};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::eventually;

#[derive(Clone, Default)]
pub struct Crew(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    /// The member that works on each shard.
    workers: BTreeMap<u32, usize>,
    ended: BTreeMap<u32, Instant>,
    /// For each start, how long its shard had been idle since earlier work.
    gaps: Vec<Option<std::time::Duration>>,
    overlaps: usize,
}

pub struct Member {
    stop: oneshot::Sender<()>,
    pub task: JoinHandle<Result<(), LockError>>,
}

impl Member {
    pub async fn stop(self) {
        drop(self.stop);
        self.task.await.unwrap().unwrap();
    }
}

struct Working(Crew, u32);

impl Drop for Working {
    fn drop(&mut self) {
        let mut record = self.0.0.lock().unwrap();
        record.workers.remove(&self.1);
        record.ended.insert(self.1, Instant::now());
    }
}

impl Crew {
    pub fn join(&self, member: usize, role: Role) -> Member {
        let ((stop, stopped), crew) = (oneshot::channel(), self.clone());
        let run = role.run(stopped.map(drop), move |duty| crew.clone().work(member, duty));
        Member { stop, task: tokio::spawn(run) }
    }

    pub async fn work(self, member: usize, duty: Duty) {
        {
            let mut record = self.0.lock().unwrap();
            record.overlaps += usize::from(record.workers.insert(duty.shard(), member).is_some());
            let gap = record.ended.get(&duty.shard()).map(Instant::elapsed);
            record.gaps.push(gap);
        }
        let _working = Working(self, duty.shard());
        duty.asked_to_leave().await;
        // The step that it finishes.
        tokio::time::sleep(crate::ms(20)).await;
    }

    /// How many shards each member works on, for those with any. It panics if any ever had two workers.
    pub fn shares(&self) -> BTreeMap<usize, usize> {
        let (record, mut shares) = (self.0.lock().unwrap(), BTreeMap::new());
        assert_eq!(record.overlaps, 0, "a shard had two workers");
        record.workers.values().for_each(|member| *shares.entry(*member).or_default() += 1);
        shares
    }

    /// Whether `count` shards are spread evenly over that many members.
    pub fn is_even(&self, count: usize, members: usize) -> bool {
        let shares = self.shares();
        let is_fair = |share: &usize| (count / members..=count.div_ceil(members)).contains(share);
        shares.values().sum::<usize>() == count
            && shares.len() == members.min(count)
            && shares.values().all(is_fair)
    }

    /// Waits for that, and gives the gap before each start since the last call.
    pub async fn settle(&self, count: usize, members: usize) -> Vec<Option<std::time::Duration>> {
        eventually!(format!("{:?} is even", self.shares()), self.is_even(count, members));
        std::mem::take(&mut self.0.lock().unwrap().gaps)
    }
}
