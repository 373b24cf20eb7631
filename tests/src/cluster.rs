//! A cluster of three shards.

use crate::{Server, until};

pub struct Cluster {
    /// The first three start as primaries, and the next three as their replicas.
    pub nodes: Vec<Server>,
}

impl Cluster {
    pub fn start(with_replicas: bool) -> Self {
        let config = "cluster-enabled yes\ncluster-node-timeout 2000\ncluster-require-full-coverage no\n\
                      cluster-replica-validity-factor 0\ncluster-allow-replica-migration no\nrepl-ping-replica-period 1";
        let nodes: Vec<_> =
            (0..if with_replicas { 6 } else { 3 }).map(|_| Server::with(config)).collect();
        for (index, node) in nodes.iter().enumerate() {
            node.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
        }
        for (index, node) in nodes.iter().enumerate() {
            let slots: Vec<String> = (0..16384)
                .filter(|slot| slot * 3 / 16384 == index)
                .map(|slot| slot.to_string())
                .collect();
            if !slots.is_empty() {
                node.run(
                    &["CLUSTER", "ADDSLOTS"]
                        .into_iter()
                        .chain(slots.iter().map(String::as_str))
                        .collect::<Vec<_>>(),
                );
            }
            for other in &nodes[..index] {
                node.run(&["CLUSTER", "MEET", "127.0.0.1", &other.port.to_string()]);
            }
        }
        for (replica, primary) in nodes.iter().skip(3).zip(&nodes) {
            until("the replica knows its primary", || {
                replica.try_query::<()>(&["CLUSTER", "REPLICATE", &id(primary)]).is_ok()
            });
        }
        let cluster = Self { nodes };
        cluster.settle();
        cluster
    }

    pub fn url(&self) -> String {
        let hosts: Vec<_> =
            self.nodes[..2].iter().map(|node| format!("127.0.0.1:{}", node.port)).collect();
        format!("redis+cluster://{}", hosts.join(","))
    }

    /// Waits until every node sees all the others as healthy, and the replicas are in step.
    pub fn settle(&self) {
        let replicas = self.nodes.len() - 3;
        until("the cluster is whole", || {
            self.nodes.iter().all(|node| {
                let (info, view) = (
                    node.try_query::<String>(&["CLUSTER", "INFO"]),
                    node.try_query::<String>(&["CLUSTER", "NODES"]),
                );
                let (info, view) = (info.unwrap_or_default(), view.unwrap_or_default());
                info.contains("cluster_state:ok")
                    && info.contains("cluster_slots_ok:16384")
                    && view.matches(" connected").count() == self.nodes.len()
                    && view.matches("slave").count() == replicas
                    && !view.contains("fail")
                    && !view.contains("handshake")
                    && (!node.is_primary() || node.replicas() == replicas / 3)
            })
        });
        self.nodes
            .iter()
            .filter(|node| node.is_primary())
            .for_each(|node| node.await_acknowledgements(replicas / 3));
    }

    /// Which of `nodes` serves `key`, by its own account.
    pub fn owner(&self, key: &str) -> usize {
        let mut owner = None;
        until("the key has an owner", || {
            let serves = |node: &Server| {
                node.try_query::<bool>(&["EXISTS", key])
                    .map_or_else(|error| error.code() == Some("ASK"), |_| true)
            };
            owner = self.nodes.iter().position(serves);
            owner.is_some()
        });
        owner.unwrap()
    }

    /// A key that node `index` serves.
    pub fn key_on(&self, index: usize) -> String {
        (0..1000).map(|number| format!("key{number}")).find(|key| self.owner(key) == index).unwrap()
    }

    /// Moves the slot of `key` to another primary, and calls `midway` before and after its keys move.
    pub fn move_slot(&self, key: &str, mut midway: impl FnMut()) {
        let owner = self.owner(key);
        let source = &self.nodes[owner];
        let target =
            self.nodes.iter().cycle().skip(owner + 1).find(|node| node.is_primary()).unwrap();
        let slot = source.query::<u16>(&["CLUSTER", "KEYSLOT", key]).to_string();
        target.run(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(source)]);
        source.run(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(target)]);
        midway();
        for key in source.query::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", &slot, "100000"]) {
            source.run(&["MIGRATE", "127.0.0.1", &target.port.to_string(), &key, "0", "5000"]);
        }
        midway();
        for node in
            [target, source].into_iter().chain(self.nodes.iter().filter(|node| node.is_primary()))
        {
            node.run(&["CLUSTER", "SETSLOT", &slot, "NODE", &id(target)]);
        }
    }

    /// A planned failover of the shard whose primary is node `index`.
    pub fn fail_over(&self, index: usize) {
        let replica = &self.nodes[(index + 3) % 6];
        replica.run(&["CLUSTER", "FAILOVER"]);
        let mut asked = std::time::Instant::now();
        until("the replica takes over", || {
            // A request that gets no votes lapses after five seconds.
            if asked.elapsed().as_secs() > 5 {
                let _ = replica.try_query::<()>(&["CLUSTER", "FAILOVER"]);
                asked = std::time::Instant::now();
            }
            replica.is_primary()
        });
    }
}

fn id(node: &Server) -> String {
    node.query(&["CLUSTER", "MYID"])
}
