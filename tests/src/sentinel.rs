//! A primary, its replicas, and three sentinels.

use std::collections::HashMap;

use crate::{Server, until};

pub struct Sentinels {
    pub servers: Vec<Server>,
    pub sentinels: Vec<Server>,
}

impl Sentinels {
    pub fn start(replicas: usize) -> Self {
        let mut servers = vec![Server::start()];
        for _ in 0..replicas {
            servers.push(servers[0].replica());
        }
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 4000",
            servers[0].port
        );
        let set = Self {
            servers,
            sentinels: (0..3).map(|_| Server::launch(&config, &["--sentinel"])).collect(),
        };
        set.settle();
        set
    }

    pub fn url(&self) -> String {
        let hosts: Vec<_> =
            self.sentinels.iter().map(|sentinel| format!("127.0.0.1:{}", sentinel.port)).collect();
        format!("redis+sentinel://{}/main", hosts.join(","))
    }

    /// Which of `servers` the first sentinel calls the primary.
    pub fn primary(&self) -> usize {
        let (_, port): (String, u16) =
            self.sentinels[0].query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]);
        self.servers.iter().position(|server| server.port == port).unwrap()
    }

    /// Waits until every sentinel knows the others, one primary, and all its replicas.
    pub fn settle(&self) {
        let replicas = self.servers.len() - 1;
        until("the sentinels agree", || {
            let primary = &self.servers[self.primary()];
            primary.replicas() == replicas
                && self.sentinels.iter().all(|sentinel| {
                    let view: HashMap<String, String> =
                        sentinel.query(&["SENTINEL", "MASTER", "main"]);
                    let known: Vec<HashMap<String, String>> =
                        sentinel.query(&["SENTINEL", "REPLICAS", "main"]);
                    let healthy = known.iter().filter(|replica| {
                        replica["flags"] == "slave" && replica["master-link-status"] == "ok"
                    });
                    view["port"] == primary.port.to_string()
                        && view["flags"] == "master"
                        && view["num-other-sentinels"] == "2"
                        && healthy.count() == replicas
                })
        });
        self.servers[self.primary()].await_acknowledgements(replicas);
    }

    /// A planned failover. Returns once the first sentinel names the new primary.
    pub fn fail_over(&self) {
        let old = self.primary();
        until("a replica is promoted", || {
            let is_done = self.primary() != old;
            if !is_done {
                // Refused while one is under way.
                let _ = self.sentinels[0].try_query::<()>(&["SENTINEL", "FAILOVER", "main"]);
            }
            is_done
        });
    }
}
