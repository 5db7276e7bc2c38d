//! How long a move that the program could do without may wait for the GPU.
//!
//! A kernel may spin until the waiting thread launches another, so a wait can be lost time. After one
//! that ran out, the next get an eighth of the time since. Each further loss doubles the least wait that
//! is worth trying, so a program with long queues gets its turn too.

use std::time::{Duration, Instant};

const LONGEST_WAIT: Duration = Duration::from_secs(2);
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
const LOST_TIME_DIVISOR: u32 = 8;

#[derive(Default)]
pub(super) struct Backoff {
    failed_at: Option<Instant>,
    least_wait: Duration,
}

impl Backoff {
    /// `None` means that it is too soon to try.
    pub fn timeout(&self, now: Instant) -> Option<Duration> {
        let earned = (self.failed_at).map_or(LONGEST_WAIT, |at| (now - at) / LOST_TIME_DIVISOR);
        (earned >= self.least_wait).then(|| earned.clamp(SHORTEST_WAIT, LONGEST_WAIT))
    }

    /// Notes that an attempt with this timeout has come to nothing.
    pub fn note_failure(&mut self, timeout: Duration, now: Instant) {
        self.least_wait = match timeout < LONGEST_WAIT {
            true => (2 * timeout).min(LONGEST_WAIT),
            false => Duration::ZERO,
        };
        self.failed_at = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries at every millisecond for ten minutes, with a GPU that needs `needed` each time. Returns
    /// the time lost, and how many attempts succeeded.
    fn run(needed: impl Fn(Duration) -> Duration) -> (Duration, u32) {
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        let (mut time, mut lost, mut successes) = (Duration::ZERO, Duration::ZERO, 0);
        while time < Duration::from_secs(600) {
            time += Duration::from_millis(1);
            match backoff.timeout(start + time) {
                Some(timeout) if timeout < needed(time) => {
                    (time, lost) = (time + timeout, lost + timeout);
                    backoff.note_failure(timeout, start + time);
                }
                Some(_) => (time, successes) = (time + needed(time), successes + 1),
                None => {}
            }
        }
        (lost, successes)
    }

    #[test]
    fn waits_that_never_succeed_cost_about_an_eighth_of_the_time() {
        let (lost, _) = run(|_| Duration::MAX);
        assert!(lost < Duration::from_secs(600 / 8), "{lost:?}");
    }

    #[test]
    fn a_gpu_that_is_always_a_second_behind_is_waited_for_again() {
        let needed = |time| Duration::from_secs(if time < LONGEST_WAIT { 99 } else { 1 });
        assert!(run(needed).1 > 500);
    }
}
