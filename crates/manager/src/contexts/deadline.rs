//! Pacing for a loop that polls the GPU.

use std::time::{Duration, Instant};

use ebbtide_os::process;

use super::Contexts;
use crate::sync::thread;

pub(crate) struct Deadline {
    at: Instant,
    pause: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self {
            at: Instant::now() + timeout,
            pause: Duration::from_micros(20),
        }
    }

    /// Long enough for a fence to pass through an idle GPU, and about what one new page costs. It
    /// never sleeps, which would take longer than that.
    pub fn for_an_idle_gpu() -> Self {
        Self {
            pause: Duration::ZERO,
            ..Self::after(Duration::from_micros(100))
        }
    }

    pub fn remaining(&self) -> Duration {
        self.at.saturating_duration_since(Instant::now())
    }

    /// Sleeps a little, or returns false if it is time to give up. A thread that is capturing gives
    /// up at once, since no fence can be recorded until its capture ends.
    pub fn pause(&mut self, contexts: &Contexts) -> bool {
        !contexts.is_capturing_here() && self.pause_even_in_a_capture()
    }

    /// The same, in a wait for something other than a fence.
    pub fn pause_even_in_a_capture(&mut self) -> bool {
        let goes_on = !self.remaining().is_zero() && process::is_running();
        if goes_on {
            thread::sleep(self.pause);
            self.pause = (self.pause * 2).min(Duration::from_millis(1));
        }
        goes_on
    }
}
