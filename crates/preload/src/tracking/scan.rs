//! Visits a table of blocks without holding up the allocations and frees that change it.

use std::collections::BTreeMap;

use parking_lot::{Mutex, MutexGuard};

const BATCH: usize = 512;

/// Shows `visit` each entry that stays in the table throughout, once. The lock is held for one batch
/// at a time, and then goes to whoever waits for it.
pub fn scan<T, V>(
    lock: &Mutex<T>,
    table: impl Fn(&mut T) -> &mut BTreeMap<u64, V>,
    mut visit: impl FnMut(u64, &mut V),
) {
    let (mut guard, mut next) = (lock.lock(), Some(0));
    while let Some(first) = next {
        let mut entries = table(&mut guard).range_mut(first..);
        (entries.by_ref().take(BATCH)).for_each(|(&key, value)| visit(key, value));
        next = entries.next().map(|(&key, _)| key);
        MutexGuard::bump(&mut guard);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn another_thread_gets_the_lock_during_a_scan_which_still_sees_each_entry_once() {
        const ENTRIES: u64 = 200 * BATCH as u64;
        let table = Mutex::new(BTreeMap::from_iter((0..ENTRIES).map(|key| (key, ()))));
        let (has_added, mut seen) = (AtomicBool::new(false), Vec::new());
        thread::scope(|threads| {
            let add = || {
                table.lock().insert(ENTRIES, ());
                has_added.store(true, Ordering::Relaxed);
            };
            let visit = |key, (): &mut ()| {
                if key == 0 {
                    threads.spawn(add);
                }
                if key % BATCH as u64 == 0 && !has_added.load(Ordering::Relaxed) {
                    thread::sleep(Duration::from_millis(100));
                }
                seen.push(key);
            };
            scan(&table, |it| it, visit);
        });
        assert!(seen.into_iter().eq(0..=ENTRIES));
    }
}
