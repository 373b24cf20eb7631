//! In some seeds each process also stands for a leader's role and for shards, and watches the leader.
//!
//! Members stop, are dropped and start again all through the storm. No role may ever have two workers. Then the
//! first host is sick for a while, and no role may stay without a healthy worker. In the calm each has one, the shares are even, nothing moves, and every watch names the leader.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use lockattr::{Duty, Lease, Role};
use send_wrapper::SendWrapper;
use simulated_system::reached;
use tokio::time::sleep;

use crate::history::{Delay, Sickness};
use crate::scenario::{Topology, at_least, ms};
use crate::waits::SHORTEST_DELAY;
use crate::workload::Worker;
use crate::world::{Phase, World};

const LEADER: &str = "leader";
const SHARD: &str = "shard";
const TTL: Duration = ms(1200);

/// For how long the first host is sick, and for how long each of its processes lives if they crash.
pub const SICKNESS: Duration = ms(8000);
pub const SHORT_LIFE: Duration = ms(900);

/// A crashed worker's lease, the second that the docs allow, the tickets of its next lives, and the time to leave.
const LONGEST_GAP: Duration = TTL.saturating_add(ms(1000 + 1500 + 200));

/// Counts one piece of a member's work for as long as it exists.
struct Unfinished(Rc<Cell<usize>>);

impl Unfinished {
    fn new(count: &Rc<Cell<usize>>) -> Self {
        count.set(count.get() + 1);
        Self(count.clone())
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

/// One piece of work, until it returns or is dropped.
struct Stay<'a> {
    world: &'a World,
    number: u64,
    lease: &'a Lease,
    has_returned: bool,
}

impl Drop for Stay<'_> {
    fn drop(&mut self) {
        let Self { world, number, lease, has_returned } = *self;
        let left = world.time_left(lease.key(), lease.token());
        let mut history = world.history.borrow_mut();
        history.roles.working.remove(&number);
        history.roles.last_worked.insert(lease.key().into(), world.now());
        let room = history.room(lease.key());
        room.leave(number);
        if !has_returned && let Some(left) = left {
            let until = world.now() + at_least(SHORTEST_DELAY.min(left));
            room.delay(number, Delay { until, limit: 1 });
        }
    }
}

impl World {
    fn shards(&self) -> u32 {
        let has_readers = self.scenario.topology != Topology::Redisson;
        if has_readers { 1 + (self.scenario.seed % 13) as u32 } else { 0 }
    }

    async fn until(&self, is_over: impl Fn() -> bool) {
        while !is_over() {
            sleep(ms(10)).await;
        }
    }

    fn fails_at_once(&self, host: usize) -> bool {
        host == 0 && self.history.borrow().roles.sickness == Some(Sickness::FailsAtOnce)
    }

    /// While a host is sick. Work that fails at once is never counted as working.
    pub fn check_gaps(&self) {
        let (now, history) = (self.now(), self.history.borrow());
        let roles = &history.roles;
        if roles.sickness.is_none() {
            return;
        }
        let keys =
            (0..self.shards()).map(|shard| format!("{SHARD}:{shard}")).chain([LEADER.into()]);
        let mut idle = Vec::new();
        for key in keys {
            let is_worked = roles.working.values().any(|(worked, ..)| *worked == key);
            let last = roles.last_worked.get(&key).copied().unwrap_or_default();
            idle.extend((!is_worked && now > last + LONGEST_GAP).then_some(key));
        }
        drop(history);
        self.check(idle.is_empty(), || {
            format!("{idle:?} stay without a worker beside healthy members")
        });
    }

    /// For the calm.
    pub fn check_roles(&self) {
        let (mut keys, mut shares) = (Vec::new(), vec![0; self.scenario.clients]);
        let (working, watched) = {
            let roles = &self.history.borrow().roles;
            (roles.working.clone(), roles.watched.clone())
        };
        for (key, host, token) in working.into_values() {
            shares[host] += usize::from(key != LEADER);
            let is_seen =
                key != LEADER || watched.values().all(|seen| *seen == Some(token.clone()));
            self.check(is_seen, || format!("{token} leads, and the watches say {watched:?}"));
            keys.push(key);
        }
        self.check(keys.len() == 1 + self.shards() as usize, || format!("only {keys:?} have work"));
        shares.sort_unstable();
        self.check(shares[shares.len() - 1] - shares[0] <= 1, || {
            format!("the shares are {shares:?}")
        });
        reached("roles are filled and even");
    }
}

impl Worker {
    pub fn stand_for_roles(&self, host: usize) {
        let (leader, count) = (self.client.leader(LEADER), self.world.shards());
        let shards = (count > 0).then(|| self.client.shards(SHARD, count));
        for role in shards.into_iter().chain([leader]) {
            self.world.state.borrow_mut().processes[host].1 += 1;
            self.spawn(self.clone().stand(role.ttl(TTL).label(host), host));
        }
        self.spawn(self.clone().watch(host));
    }

    async fn watch(self, host: usize) {
        let (mut watch, world) = (self.client.watch(LEADER), &self.world);
        loop {
            let holder = tokio::select! {
                biased;
                () = world.until(|| world.phase() >= Phase::Draining) => return,
                holder = watch.changed() => holder,
            };
            world.check(holder.is_ok(), || format!("a watch gave {holder:?}"));
            let token = holder.ok().flatten().and_then(|holder| holder.token().map(str::to_owned));
            world.history.borrow_mut().roles.watched.insert(host, token);
        }
    }

    async fn stand(self, role: Role, host: usize) {
        let mut random = Rng::with_seed(simulated_system::random().into());
        while self.world.phase() < Phase::Draining {
            let (world, end) = (self.world.clone(), self.world.now() + ms(random.u64(..5000)));
            // A member starts again as its work begins to fail, and again once that is mended.
            let was_failing = world.fails_at_once(host);
            let is_over = move || match world.phase() {
                Phase::Storm => end <= world.now(),
                _ if world.fails_at_once(host) != was_failing => true,
                phase => phase >= Phase::Draining,
            };
            let (world, is_dropped) = (self.world.clone(), random.u8(..4) == 0);
            let ending = async move { world.until(is_over).await };
            let (stop, dropped) =
                if is_dropped { (None, Some(ending)) } else { (Some(ending), None) };
            let worker = SendWrapper::new(self.clone());
            let unfinished = Rc::new(Cell::new(0));
            let count = SendWrapper::new(unfinished.clone());
            let work = move |duty| {
                SendWrapper::new((*worker).clone().serve(duty, host, Unfinished::new(&count)))
            };
            tokio::select! {
                biased;
                () = if_any(dropped) => {}
                outcome = role.clone().try_run(SendWrapper::new(if_any(stop)), work) => {
                    self.world.check(outcome.is_ok(), || format!("a role ended with {outcome:?}"));
                    self.world.check(unfinished.get() == 0, || "`run` ended before its work".into());
                }
            }
        }
        self.world.state.borrow_mut().processes[host].1 -= 1;
    }

    async fn serve(
        self,
        duty: Duty,
        host: usize,
        _counted: Unfinished,
    ) -> Result<(), &'static str> {
        let (world, lease) = (&*self.world, duty.lease());
        let key = lease.key();
        world.note(format!("# host {host} starts on {key}"));
        world.check(world.phase() != Phase::Calm, || format!("{key} moved in the calm"));
        if world.fails_at_once(host) {
            reached("a role's work fails at once");
            return Err("this host is sick");
        }
        let number = {
            let mut history = world.history.borrow_mut();
            history.roles.started += 1;
            let number = history.roles.started;
            history.roles.working.insert(number, (key.into(), host, lease.token().into()));
            history.room(key).enter(number, 1);
            number
        };
        let is_delayed = world.history.borrow_mut().room(key).is_delayed(1, world.now());
        world.check(!is_delayed, || format!("work on {key} started within another's lock delay"));
        let mut stay = Stay { world, number, lease, has_returned: false };
        let mut random = Rng::with_seed(simulated_system::random().into());
        let quits_at = world.now() + ms(random.u64(1200..12_000));
        let is_slow = world.phase() == Phase::Storm && random.u8(..4) == 0;
        let time_to_leave = ms(random.u64(..if is_slow { 1000 } else { 200 }));
        let mut work = pin!(async {
            tokio::select! {
                biased;
                () = duty.asked_to_leave() => sleep(time_to_leave).await,
                () = world.until(|| world.phase() == Phase::Storm && quits_at <= world.now()) => {}
            }
        });
        poll_fn(|cx| {
            let rival = world.history.borrow_mut().room(key).poll(number);
            // Whoever's lock an operator has removed may run on for one `ttl`.
            let is_recent =
                |(removed, at): &(String, _)| removed == key && world.now() < *at + TTL * 2;
            let was_robbed = world.history.borrow().removals.iter().any(is_recent);
            world.check(rival.is_none() || was_robbed, || format!("{key} has two workers"));
            work.as_mut().poll(cx)
        })
        .await;
        stay.has_returned = true;
        Ok(())
    }
}

async fn if_any(event: Option<impl Future<Output = ()>>) {
    match event {
        Some(event) => event.await,
        None => pending().await,
    }
}
