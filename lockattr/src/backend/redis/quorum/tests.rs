//! Votes that a spread crosses, on real servers.

use lockattr_tests::{Server, eventually};

use super::*;
use crate::env;

const TERMS: Terms =
    Terms { ttl: Duration::from_secs(600), limit: Limit::EXCLUSIVE, renewed: true };

/// A token that was granted, and has then been removed from the first two of three servers.
struct Scene {
    servers: [Server; 3],
    quorum: Quorum,
    mint: Arc<Mint>,
    holding: Holding,
}

impl Scene {
    async fn new() -> Self {
        env::start_background().unwrap();
        let servers = [(); 3].map(|()| Server::start());
        let url = |server: &Server| format!("{}?io_timeout=60&connect_timeout=60", server.url());
        let mut settings = Settings::new(servers.iter().map(url).collect(), true);
        let (plans, mint) =
            (Plan::all(&mut settings).unwrap(), Arc::new(Mint::new(env::identity())));
        let quorum = Quorum::new(plans, &settings, &mint, &Arc::default()).unwrap();
        let holding = Holding { key: "k".into(), token: mint.token("", &None), is_alone: false };
        let attempt = quorum.try_lock(&holding.key, &holding.token, TERMS).reply.await;
        assert!(matches!(attempt, Ok(Attempt::Granted)));
        // A request that is still queued when the vote ends would be withdrawn.
        for server in quorum.servers.iter() {
            server.try_lock(&holding.key, &holding.token, TERMS).reply.await.unwrap();
        }
        servers[..2].iter().for_each(|server| server.run(&["DEL", "k"]));
        Self { servers, quorum, mint, holding }
    }

    fn spread_to(&self, server: usize) {
        let Holding { key, token, .. } = &self.holding;
        self.quorum.tracker.spread(key, token, server, |_| Receipt::default());
    }

    /// Confirms the token, and asks for the next caller.
    fn confirm(&self) -> Pending<Report> {
        let next = Batch::one_try(&self.mint.token("", &None), TERMS);
        let batch = Batch { confirm: Some(self.holding.token.clone()), ..next };
        self.quorum.exchange(&self.holding.key, &batch).reply
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spread_to_another_server_does_not_hide_a_loss() {
    let scene = Scene::new().await;
    let (renewal, confirmation) =
        (scene.quorum.renew(&scene.holding, TERMS.ttl, None), scene.confirm());
    scene.spread_to(2);
    assert!(!renewal.await.unwrap());
    assert_eq!(confirmation.await.unwrap().were_held, [false]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_confirmation_that_a_spread_leaves_undecided_keeps_no_grant() {
    let scene = Scene::new().await;
    let confirmation = scene.confirm();
    scene.spread_to(1);
    assert_eq!(confirmation.await.err().map(|error| error.kind()), Some(ErrorKind::Unavailable));
    eventually!("the ask is undone", scene.servers[..2].iter().all(|it| it.get("k").is_none()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_that_overtook_an_ask_counts_only_if_that_ask_stays_unanswered() {
    let scene = Scene::new().await;
    let Holding { key, token, .. } = &scene.holding;
    let renew = || scene.quorum.renew(&scene.holding, TERMS.ttl, None);
    let ask = Receipt::default();
    scene.quorum.tracker.spread(key, token, 1, |_| ask.clone());
    assert!(!renew().await.unwrap());
    let crossed = renew();
    ask.answer();
    assert_eq!(crossed.await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(!renew().await.unwrap());
}
