//! Starts faults at random during the storm, and ends each after a while.

use std::time::Duration;

use fastrand::Rng;
use turmoil::Sim;

use crate::scenario::{Fault, STALL, Topology, ms};
use crate::server::View;
use crate::world::{Phase, World, client_host, sentinel_host, server_host};

type Action = Box<dyn FnOnce(&World, &mut Sim)>;

pub struct Faults {
    random: Rng,
    next: Duration,
    /// What is to happen, and when.
    agenda: Vec<(Duration, Action)>,
    /// Hosts and links that are in a fault, and until when.
    taken: Vec<(String, Duration)>,
    /// How many hand-overs there had been at the last step.
    passes: u64,
}

impl Faults {
    pub fn new(random: Rng) -> Self {
        Self { random, next: ms(200), agenda: Vec::new(), taken: Vec::new(), passes: 0 }
    }

    pub fn are_over(&self) -> bool {
        self.agenda.is_empty()
    }

    pub fn step(&mut self, world: &World, sim: &mut Sim) {
        let now = world.now();
        if world.scenario.has_stall {
            let is_paused = STALL.contains(&now);
            world
                .servers
                .iter()
                .for_each(|server| server.borrow_mut().faults.is_paused = is_paused);
            if now == STALL.start {
                world.history.borrow_mut().struck.push(Fault::PauseServer);
            }
        } else if world.phase() == Phase::Storm && self.next <= now {
            self.next = now + world.scenario.fault_gap.mul_f64(2.0 * self.random.f64());
            self.taken.retain(|(_, until)| now <= *until);
            if let Some(fault) = self.random.choice(&world.scenario.faults) {
                self.start(*fault, world, sim);
            }
        }
        if world.scenario.is_robbed && world.phase() == Phase::Storm {
            self.rob_a_turn(world);
        }
        self.agenda.extract_if(.., |(at, _)| *at <= now).for_each(|(_, action)| action(world, sim));
    }

    /// A removal at a random time would rarely come between a hand-over and its confirmation.
    fn rob_a_turn(&mut self, world: &World) {
        let passes = world.history.borrow().passes;
        if std::mem::replace(&mut self.passes, passes) < passes && self.random.u8(..16) == 0 {
            world.history.borrow_mut().strike(Fault::Force, world.now());
            world.remove_lock("k0".into(), &mut self.random);
        }
    }

    pub fn crash_and_restart(&mut self, client: usize, world: &World, sim: &mut Sim) {
        let end = world.now() + ms(10);
        world.history.borrow_mut().strike(Fault::CrashClient, end);
        simulated_system::reached("a member crashes in a loop");
        self.crash(client, end, world, sim);
    }

    fn crash(&mut self, client: usize, until: Duration, world: &World, sim: &mut Sim) {
        let (process, _) = world.state.borrow().processes[client];
        world.history.borrow_mut().crashed(process, world.now());
        sim.crash(client_host(client));
        self.at(until, move |_, sim| sim.bounce(client_host(client)));
    }

    fn at(&mut self, time: Duration, action: impl FnOnce(&World, &mut Sim) + 'static) {
        self.agenda.push((time, Box::new(action)));
    }

    /// False if one of them is in a fault already.
    fn take(&mut self, names: &[&str], until: Duration) -> bool {
        let is_free = self.taken.iter().all(|(name, _)| !names.contains(&name.as_str()));
        self.taken.extend(names.iter().filter(|_| is_free).map(|name| (name.to_string(), until)));
        is_free
    }

    fn start(&mut self, fault: Fault, world: &World, sim: &mut Sim) {
        let longest = *self.random.choice(&[30, 300, 1200, 2500]).unwrap();
        let (now, length) = (world.now(), ms(self.random.u64(1..longest)));
        let (c, s) =
            (self.random.usize(..world.scenario.clients), self.random.usize(..world.servers.len()));
        let s = if world.scenario.topology == Topology::Quorum {
            s
        } else {
            world.state.borrow().primary
        };
        let (client, server, end) = (client_host(c), server_host(s), now + length);
        let (link, process) = (format!("{client}-{server}"), world.state.borrow().processes[c].0);
        let place: &str = match fault {
            Fault::Delay | Fault::Partition => &link,
            Fault::PauseClient | Fault::CrashClient => &client,
            Fault::Suspend => "every client",
            Fault::FailKey => "a key",
            Fault::LostReplies | Fault::StrayReplies | Fault::LostWakeUps => {
                &format!("{server} {fault:?}")
            }
            Fault::PauseServer
            | Fault::SlowCommits
            | Fault::CrashServer
            | Fault::Restart
            | Fault::Force
            | Fault::LockRows => &server,
            Fault::Failover => return self.fail_over(world, sim),
        };
        // Clients take no lock for 2 s after a restart, and the next one must find holders again.
        if fault == Fault::Restart && !self.take(&["restart"], end + ms(2500)) {
            return;
        }
        if self.taken.iter().any(|(name, _)| name == "failover") || !self.take(&[place], end) {
            return;
        }
        world.history.borrow_mut().strike(fault, end);
        world.note(format!("fault: {fault:?} at {place} for {length:?}"));
        let faults = move |world: &World, change: &dyn Fn(&mut crate::server::Faults)| {
            change(&mut world.servers[s].borrow_mut().faults)
        };
        match fault {
            Fault::Delay | Fault::Partition => {
                // A quorum gets over the loss of one link, so half of these take a second.
                let second = server_host((s + 1) % 3);
                let takes_two = world.scenario.topology == Topology::Quorum
                    && self.random.bool()
                    && self.take(&[&format!("{client}-{second}")], end);
                if takes_two {
                    world.note(format!("fault: the same at {client}-{second}"));
                    self.cut(fault, client.clone(), second, end, sim);
                }
                self.cut(fault, client, server, end, sim);
            }
            Fault::LostReplies => {
                let share = self.random.f64() / 20.0;
                faults(world, &|faults| faults.lost_replies = share);
                self.at(end, move |world, _| faults(world, &|faults| faults.lost_replies = 0.0));
            }
            Fault::StrayReplies => {
                faults(world, &|faults| faults.stray_replies = 0.02);
                self.at(end, move |world, _| faults(world, &|faults| faults.stray_replies = 0.0));
            }
            Fault::LostWakeUps => {
                let share = self.random.f64() * 1.5;
                faults(world, &|faults| faults.lost_wake_ups = share);
                self.at(end, move |world, _| faults(world, &|faults| faults.lost_wake_ups = 0.0));
            }
            Fault::FailKey => {
                world.fail_key(world.one_key_of_several(&mut self.random));
                self.at(end, |world, _| world.fail_key(None));
            }
            Fault::PauseServer => {
                faults(world, &|faults| faults.is_paused = true);
                self.at(end, move |world, _| faults(world, &|faults| faults.is_paused = false));
            }
            Fault::SlowCommits => {
                let flush = ms(self.random.u64(1..10));
                faults(world, &|faults| faults.flush = flush);
                self.at(end, move |world, _| {
                    faults(world, &|faults| faults.flush = Duration::ZERO)
                });
            }
            Fault::PauseClient => {
                simulated_system::set_paused(process, true);
                self.at(end, move |_, _| simulated_system::set_paused(process, false));
            }
            Fault::Suspend => {
                simulated_system::suspend(length);
                world.history.borrow_mut().suspended(now, length);
            }
            Fault::CrashClient => self.crash(c, end, world, sim),
            Fault::CrashServer => {
                if world.scenario.topology == Topology::Quorum {
                    world.forget_spare_locks((s + 1) % 3);
                }
                sim.crash(&*server);
                self.at(end, move |_, sim| sim.bounce(server));
            }
            Fault::Restart => {
                world.lose_every_key();
                world.history.borrow_mut().outage = Some(now..end);
                sim.crash(&*server);
                self.at(end, move |world, sim| {
                    world.servers[s].borrow_mut().start_anew();
                    sim.bounce(server);
                });
            }
            Fault::Force => world.remove_a_lock(&mut self.random),
            Fault::LockRows => {
                world.lock_rows(&mut self.random);
                self.at(end, |world, _| world.database().unwrap().unlock_rows());
            }
            Fault::Failover => {}
        }
    }

    fn cut(&mut self, fault: Fault, client: String, server: String, end: Duration, sim: &mut Sim) {
        if fault == Fault::Delay {
            sim.hold(&*client, &*server);
            self.at(end, move |_, sim| sim.release(client, server));
        } else {
            let (from, to) = if self.random.bool() { (client, server) } else { (server, client) };
            sim.partition_oneway(&*from, &*to);
            self.at(end, move |_, sim| sim.repair_oneway(from, to));
        }
    }

    /// Only one at a time, and with time between for clients to count the replicas again.
    fn fail_over(&mut self, world: &World, sim: &mut Sim) {
        let (now, old) = (world.now(), world.state.borrow().primary);
        let noticed = now + ms(self.random.u64(100..900));
        let promoted = noticed + ms(self.random.u64(100..2000));
        let end = promoted + ms(self.random.u64(100..2000));
        if !self.taken.is_empty() || !self.take(&["failover"], end + ms(1500)) {
            return;
        }
        world.history.borrow_mut().strike(Fault::Failover, end);
        let kind = *self
            .random
            .choice(&["a replica crashes", "the primary crashes", "the primary is cut off"])
            .unwrap();
        world.note(format!(
            "fault: {kind}; noticed at {noticed:?}, promoted at {promoted:?}, over at {end:?}"
        ));
        let replica = (old + 1) % 3;
        let lost = if kind == "a replica crashes" { replica } else { old };
        for link in &mut world.servers[old].borrow_mut().replicas {
            link.is_connected &= lost != old && link.server != lost;
        }
        // The first sentinel and the first client are cut off with the primary.
        let is_split = kind == "the primary is cut off";
        let minority = [server_host(old), sentinel_host(0), client_host(0)];
        let hosts = (0..3)
            .flat_map(|index| [server_host(index), sentinel_host(index)])
            .chain((0..world.scenario.clients).map(client_host));
        let majority: Vec<_> = hosts.filter(|host| is_split && !minority.contains(host)).collect();
        let cut: Vec<_> =
            minority.iter().flat_map(|a| majority.iter().map(|b| (a.clone(), b.clone()))).collect();
        cut.iter().for_each(|(a, b)| sim.partition(&**a, &**b));
        if !is_split {
            sim.crash(server_host(lost));
        }

        let first_informed = usize::from(is_split);
        self.at(noticed, move |world, _| {
            for sentinel in 0..3 {
                let is_up = |server| (server == lost) == (sentinel < first_informed);
                set_view(world, sentinel, old, 0, is_up, is_up(old) && lost != old);
            }
        });
        if lost == old {
            self.at(promoted, move |world, _| {
                let mut replicas = [replica, (old + 2) % 3];
                replicas.sort_by_key(|replica| world.servers[*replica].borrow().offset());
                let [other, new] = replicas;
                world.servers[new].borrow_mut().is_replica = false;
                world.servers[new]
                    .borrow_mut()
                    .adopt(other, &mut world.servers[other].borrow_mut());
                world.state.borrow_mut().primary = new;
                world.history.borrow_mut().has_failed_over = true;
                (first_informed..3).for_each(|sentinel| {
                    set_view(world, sentinel, new, 1, |server| server != old, true)
                });
            });
        }
        self.at(end, move |world, sim| {
            let primary = world.state.borrow().primary;
            world.servers[primary].borrow_mut().adopt(lost, &mut world.servers[lost].borrow_mut());
            cut.into_iter().for_each(|(a, b)| sim.repair(a, b));
            sim.bounce(server_host(lost));
            (0..3).for_each(|sentinel| {
                set_view(
                    world,
                    sentinel,
                    primary,
                    u64::from(sentinel < first_informed),
                    |_| true,
                    true,
                )
            });
        });
    }
}

fn set_view(
    world: &World,
    sentinel: usize,
    primary: usize,
    epochs: u64,
    is_up: impl Fn(usize) -> bool,
    are_linked: bool,
) {
    let view = &mut world.sentinels[sentinel].borrow_mut().view;
    let replicas = (0..3)
        .filter(|server| *server != primary)
        .map(|server| (server_host(server), is_up(server), are_linked))
        .collect();
    *view = view.take().map(|view| View {
        epoch: view.epoch + epochs,
        primary: (server_host(primary), is_up(primary)),
        replicas,
        ..view
    });
}
