//! One suite for every backend. Each case has its own prefix, and must leave nothing under it.
//!
//! Each backend is one test, whose cases share a deployment. `LOCKATTR_CASE` keeps only the cases
//! whose names contain it: `LOCKATTR_CASE=kinds::fences_rise scripts/test --test conformance single`.

mod basics;
mod blocking;
mod contention;
mod deadlocks;
mod delay;
mod edges;
mod endings;
mod joined;
mod kinds;
mod operating;
mod order;
mod outliving;
mod paused;
mod proofs;
mod reentry;
mod refusals;
mod roles;
mod shutdown;
mod turns;

use std::sync::Arc;

use contention::comes_to_wait;
use futures_util::{StreamExt, stream};
use lockattr::{Client, Guard};
use lockattr_tests::{Deployment, Topology, eventually, ms, soon};

/// Two clients that are rivals, as two processes would be.
pub struct Pair {
    a: Client,
    b: Client,
}

/// Until a lease of at least this length has expired, on the backend's own clock.
async fn outlast(client: &Client, span: std::time::Duration) {
    // A busy machine cannot grant a shorter one in time.
    let span = span.max(ms(400));
    let timer = client.lock("timer").ttl(span).renew(false).acquire().await.unwrap();
    eventually!("the timer has expired", client.inspect(timer.key()).await.unwrap().is_none());
}

/// Hangs unless `free` wakes the waiter. Its polls are an hour apart, or where it has a ticket to
/// keep, about half a second: too long for this many rounds.
async fn hand_over_often<F: Future>(a: &Client, b: &Client, free: impl Fn(Guard) -> F) {
    for _ in 0..80 {
        let guard = a.lock("k").acquire().await.unwrap();
        let waiter = b.lock("k").retry(ms(3_600_000)).wait_forever().run(async {});
        let waits = comes_to_wait(b, "k");
        let freeing = async {
            waits.await;
            free(guard).await;
        };
        tokio::join!(biased; waiter, freeing).0.unwrap();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Nothing,
    Order,
    Read,
    Permits,
    Fence,
    WakeUps,
    List,
}

impl Needs {
    fn are_met_by(self, topology: Topology) -> bool {
        match topology {
            Topology::Quorum => {
                matches!(self, Self::Nothing | Self::Read | Self::WakeUps | Self::List)
            }
            Topology::Redisson => {
                matches!(self, Self::Nothing | Self::Fence | Self::WakeUps | Self::List)
            }
            Topology::Resp2 | Topology::PgBouncer => self != Self::WakeUps,
            Topology::Twemproxy => !matches!(self, Self::WakeUps | Self::List),
            _ => true,
        }
    }
}

type Case = (&'static str, Needs, fn(Pair) -> futures_util::future::BoxFuture<'static, ()>);

macro_rules! cases {
    ($($needs:ident: $($case:path),+;)+) => {
        &[$($((stringify!($case), Needs::$needs, |pair| Box::pin($case(pair))),)+)+]
    };
}

const CASES: &[Case] = cases! {
    Nothing:
        basics::excludes, basics::zero_wait_is_one_attempt, basics::wait_is_not_tied_to_ttl,
        basics::watchdog_outlasts_ttl, basics::lease_ends_without_renewal, basics::late_release_harms_nobody,
        basics::long_wait_for_a_short_lease, basics::loss_stops_the_body, basics::loss_lets_a_body_finish,
        basics::drop_at_every_await_releases, basics::panic_releases, basics::body_drops_before_release,
        basics::a_clone_does_not_prolong, basics::keys_are_only_text, basics::bad_input_is_refused,
        reentry::nested_call_enters, reentry::joined_calls_exclude, reentry::spawned_task_inherits_nothing,
        reentry::acquire_is_deadlock, reentry::takes_only_new_keys,
        reentry::escaped_call_stops, proofs::a_lease_has_the_keys_that_its_call_named,
        kinds::opposite_orders, kinds::all_or_none, kinds::losing_one_key_loses_all,
        kinds::first_key_outlasts_the_wait, kinds::segments_spread, kinds::first_free_segment,
        kinds::no_waiter_stays_behind_a_stuck_segment,
        kinds::min_hold_keeps_others_out, kinds::max_hold_stops_a_body, kinds::max_hold_releases_a_guard,
        kinds::overlapping_lists, turns::excludes_beside_arrival_order, turns::no_turn_gives_ok_after_its_key_was_removed, turns::min_hold_ends_a_run,
        turns::a_turn_that_is_never_collected_is_released, turns::a_detached_turn_passes_nothing_on,
        outliving::a_body_outlives_its_caller, outliving::a_finishing_call_keeps_its_callers_lock,
        outliving::a_thread_retains_the_lock, outliving::the_last_retained_releases,
        outliving::max_hold_ends_what_is_retained, outliving::a_retained_turn_keeps_out_the_next,
        outliving::extend_outlasts_ttl, outliving::one_resumes_a_handle, outliving::a_handle_ends_with_its_time,
        endings::cooldown_follows_only_a_success, endings::release_after_keeps_others_out,
        endings::an_inner_cooldown_keeps_only_its_key, endings::an_inner_min_hold_outlasts_the_outer_call,
        endings::an_inner_max_hold_stops_only_the_inner_body, endings::each_body_follows_its_own_on_lost,
        endings::a_kept_result_stands, blocking::threads_exclude_and_re_enter,
        blocking::a_loss_and_max_hold_show_in_the_result, blocking::it_works_inside_a_runtime,
        deadlocks::the_wait_that_would_end_first_is_chosen, deadlocks::a_long_ring_loses_one_wait_and_those_behind_it_none,
        deadlocks::the_earlier_of_several_keys_forms_an_edge, deadlocks::segments_deadlock_only_if_all_are_stuck,
        deadlocks::edges_that_never_meet_are_no_deadlock, operating::any_label_is_shown_with_its_holder,
        operating::held_for_counts_from_the_grant, operating::only_the_named_holder_is_removed,
        operating::busy_names_the_holder,
        deadlocks::a_call_with_many_long_keys_is_seen,
        kinds::one_attempt_finds_the_only_free_segment, outliving::an_extension_is_trusted_for_its_whole_span,
        endings::an_inner_min_hold_is_on_the_server_before_its_body,
        deadlocks::a_longer_wait_that_began_sooner_can_be_the_first_to_end,
        edges::a_made_up_handle_is_only_text, edges::a_local_task_inherits_nothing,
        edges::an_extended_lease_still_hears_of_a_loss, edges::a_detach_that_fails_keeps_nothing,
        edges::an_unpolled_call_holds_up_no_segment, edges::a_segment_shows_its_own_callers_label,
        edges::an_unpolled_nested_call_holds_up_no_other,
        refusals::only_a_holder_that_has_ended_gives_a_time, refusals::a_call_that_is_not_reentrant_is_refused,
        shutdown::shutdown_waits_for_a_finishing_body, shutdown::drain_waits_for_bodies_and_retained_holds,
        shutdown::a_thread_releases_a_guard,
        roles::one_leads_until_it_stops, roles::work_leaves_under_its_lock,
        roles::it_stands_again_after_a_return_a_panic_and_a_loss, roles::bad_roles_and_watches_end_at_once,
        roles::a_watch_gives_each_change_of_holder, roles::a_campaign_leads_only_while_its_lease_lasts,
        roles::the_longest_label_of_a_role_arrives_whole,
        delay::a_late_write_lands_before_the_next_read, delay::a_body_that_is_stopped_keeps_its_keys,
        delay::only_an_error_after_a_long_wait_keeps_the_key, delay::an_inner_body_keeps_the_key_that_it_inherits,
        blocking::a_stolen_job_does_not_enter,
        joined::every_hold_is_kept_extended_and_released, joined::the_loss_of_any_hold_shows_in_every_method,
        operating::background_release;
    WakeUps: order::release_wakes_the_waiter, operating::force_release_wakes;
    List: operating::lists_locks, reentry::reuses_a_segment;
    Order:
        order::a_call_that_pauses_before_it_queues_costs_nobody_a_turn,
        order::arrival_order, order::releaser_does_not_barge, order::leavers_leave_the_queue,
        order::grant_crosses_departure, order::writer_is_not_passed, order::readers_enter_together,
        order::nested_read_passes_a_writer, order::a_writer_behind_many_readers_is_not_passed, order::cancelled_bodies_leave_the_order_alone,
        turns::only_batched_calls_pass_a_rival_and_not_for_long, turns::a_call_that_waited_is_resumed_under_its_own_label,
        order::a_nested_call_has_its_callers_position, order::a_future_that_keeps_missing_its_turn_gets_it_in_the_end,
        deadlocks::a_queued_writer_holds_up_a_reader, operating::the_queue_names_each_clients_first_waiter,
        operating::a_turn_that_lasts_shows_its_own_label;
    Read: delay::a_reader_has_none, roles::the_fewest_shards_move, roles::a_shard_that_is_held_by_hand_waits_and_holds_up_no_other,
        roles::a_stop_during_a_rebalance_waits_for_work_that_is_slow_to_leave,
        roles::members_that_disagree_leave_no_shard_idle, roles::a_member_whose_entry_is_removed_joins_again,
        edges::an_unpolled_nested_writer_holds_up_no_reader, kinds::readers_share, kinds::each_reader_has_a_lease, reentry::upgrade_is_deadlock, reentry::reads_inside_a_writer;
    Permits: refusals::a_permit_that_ends_makes_room_only_for_its_like,
        kinds::permits_bound_holders, kinds::smallest_limit_holds, reentry::reuses_a_permit,
        outliving::a_resumed_permit_keeps_its_kind_and_fences_higher, deadlocks::a_permit_that_will_come_free_is_no_deadlock;
    Fence: kinds::fences_rise, kinds::no_fence_after_a_loss, kinds::nested_fence_covers_inherited_keys,
        turns::each_turn_has_its_own_lease_and_fence, turns::a_lost_turn_passes_nothing_on,
        proofs::every_key_has_a_rising_fence, proofs::a_key_keeps_the_fence_of_the_call_that_took_it,
        proofs::no_proof_after_a_loss, proofs::a_thread_gets_the_same_proof,
        blocking::a_thread_draws_fences, joined::a_fence_and_a_proof_confirm_every_hold;
};

async fn conform(topology: Topology) {
    let wanted = std::env::var("LOCKATTR_CASE").unwrap_or_default();
    let named = CASES.iter().filter(|(name, ..)| name.contains(&wanted));
    assert!(named.clone().next().is_some(), "no case has {wanted:?} in its name");
    let cases: Vec<_> = named.filter(|(_, needs, _)| needs.are_met_by(topology)).collect();
    if cases.is_empty() {
        return println!("{topology:?} does not offer what {wanted:?} needs");
    }
    let deployment = Arc::new(Deployment::start(topology));
    let run = |&(name, _, case): &Case| {
        let prefix = format!("{name}:");
        // In memory, only clones of one client are rivals, and each case needs its own.
        let deployment = if topology == Topology::Memory {
            Arc::new(Deployment::start(topology))
        } else {
            deployment.clone()
        };
        let (a, b) = (deployment.client(&prefix), deployment.client(&prefix));
        let checked = tokio::spawn(async move {
            let client = a.clone();
            let has_queue = Needs::Order.are_met_by(topology);
            soon(contention::watched(has_queue, case(Pair { a, b }))).await;
            let is_left =
                |key: &String| key.starts_with(&prefix) && !key.ends_with("lockattr:fence");
            let is_clean =
                || deployment.servers().iter().all(|server| !server.keys().iter().any(is_left));
            let is_listed = async || {
                Needs::List.are_met_by(topology) && !client.list().await.unwrap().is_empty()
            };
            eventually!("no lock is left", !is_listed().await && is_clean());
        });
        async move { checked.await.err().map(|_| name) }
    };
    let outcomes: Vec<_> = stream::iter(cases).map(run).buffer_unordered(5).collect().await;
    let failed: Vec<_> = outcomes.into_iter().flatten().collect();
    assert!(failed.is_empty(), "failed on {topology:?}: {failed:?}");
    if let Some(server) = deployment.postgres() {
        let sweeper = deployment.client("");
        sweeper.ping().await.unwrap();
        eventually!("no row is left", server.keys().is_empty());
    }
}

macro_rules! backends {
    ($($name:ident: $topology:ident),+) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            conform(Topology::$topology).await;
        }
    )+};
}

backends!(memory: Memory, single: Single, replicated: Replicated, sentinel: Sentinel, cluster: Cluster, quorum: Quorum, redisson: Redisson);
backends!(resp2: Resp2, one_node_cluster: OneNodeCluster, twemproxy: Twemproxy);
backends!(postgres: Postgres, pgbouncer: PgBouncer);

#[tokio::test(start_paused = true)]
async fn memory_under_a_paused_clock() {
    conform(Topology::Memory).await;
}
