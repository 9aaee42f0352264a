//! Keeping repeated work within a share of one CPU.

use std::time::{Duration, Instant};

/// Work may take one part in this many of the time.
const SHARE: u32 = 60;
/// Work that comes after a rest may take this long before it is slowed.
const BURST: Duration = Duration::from_millis(50);
/// However long it took, it may run again after this.
const LONGEST_REST: Duration = Duration::from_secs(20);

pub struct Pace {
    /// When the work so far will have been paid for.
    paid_at: Instant,
}

impl Pace {
    pub fn new() -> Self {
        Self { paid_at: Instant::now() }
    }

    /// When the work may next run. It can be in the past.
    pub fn next(&self) -> Instant {
        self.paid_at.checked_sub(BURST * SHARE).unwrap_or(self.paid_at)
    }

    pub fn run<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let before = cpu_time();
        let result = work();
        self.spend(Instant::now(), cpu_time().saturating_sub(before));
        result
    }

    /// For work that waits for other threads, whose CPU time this one cannot see.
    pub fn run_on_any_thread<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (before, result) = (Instant::now(), work());
        self.spend(Instant::now(), before.elapsed());
        result
    }

    fn spend(&mut self, now: Instant, cost: Duration) {
        self.paid_at =
            (self.paid_at.max(now) + cost * SHARE).min(now + BURST * SHARE + LONGEST_REST);
    }
}

/// Unlike the time on a clock, it does not grow while a busy node keeps this thread waiting.
fn cpu_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rare_work_never_waits_and_constant_work_keeps_to_its_share() {
        let (mut pace, cost) = (Pace::new(), Duration::from_millis(40));
        let start = Instant::now() + Duration::from_secs(100);
        pace.spend(start, cost);
        assert!(pace.next() <= start);

        let mut now = start;
        for _ in 0..1000 {
            now = pace.next().max(now);
            pace.spend(now, cost);
        }
        let share = (cost * 1000).div_duration_f64(now - start);
        assert!((0.016..0.017).contains(&share), "{share}");
    }
}
