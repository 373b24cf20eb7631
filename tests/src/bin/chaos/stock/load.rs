//! What the callers do, and how long their writes take.
//!
//! The load stays within what the lock delay promises: a write lands within 50 ms plus three times
//! the body's wait. A slow commit does so wherever its body is stopped. A stalled one does so only
//! after the body's own timeout, so its caller neither hangs up nor times out.

use std::time::Duration;

use fastrand::Rng;
use lockattr_tests::ms;

pub const READ: Duration = ms(1);
const COMMIT: Duration = ms(3);
const SLOW_COMMIT: Duration = ms(40);
pub const STALLED_COMMIT: Duration = ms(300);
/// The body's own, around its write.
pub const WRITE_TIMEOUT: Duration = ms(100);

#[derive(clap::Args)]
pub struct Load {
    /// The callers in each process. Each makes one call after another.
    #[arg(long, default_value_t = 4)]
    pub callers: u32,
    /// One caller in N hangs up while its body runs. 0 means none.
    #[arg(long, value_name = "N", default_value_t = 20)]
    hang_ups: u32,
    /// One commit in N takes 40 ms instead of 3 ms. 0 means none.
    #[arg(long, value_name = "N", default_value_t = 50)]
    slow_commits: u32,
    /// One commit in N takes 300 ms, and its body gives up after 100 ms. 0 means none.
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub stalls: u32,
    /// Each call times out after a random number of milliseconds in this range.
    #[arg(long, num_args = 2, value_names = ["LEAST", "MOST"], default_values_t = [20, 1000])]
    timeout: Vec<u64>,
}

/// What happens to one call.
pub struct Fate {
    pub commit: Duration,
    /// Counted from the start of the body.
    pub hang_up: Option<Duration>,
    /// Counted from the start of the call.
    pub timeout: Duration,
}

impl Load {
    pub fn draw(&self, random: &mut Rng) -> Fate {
        if one_in(self.stalls, random) {
            return Fate { commit: STALLED_COMMIT, hang_up: None, timeout: Duration::MAX };
        }
        let commit = if one_in(self.slow_commits, random) { SLOW_COMMIT } else { COMMIT };
        let within_body = (READ + commit).mul_f64(random.f64());
        let hang_up = one_in(self.hang_ups, random).then_some(within_body);
        let timeout = ms(random.u64(self.timeout[0]..=self.timeout[1]));
        Fate { commit, hang_up, timeout }
    }

    /// The callers start over this time, so that they do not all time out together.
    pub fn ramp(&self) -> Duration {
        ms(self.timeout[0]).min(ms(1000))
    }
}

fn one_in(count: u32, random: &mut Rng) -> bool {
    count > 0 && random.u32(..count) == 0
}
