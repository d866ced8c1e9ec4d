//! A parallel map on plain threads. Rayon could deadlock here: back ends use its pool while
//! loading, and a worker that waits there would steal another case while it holds a device's lock.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

/// Applies `work` to every item on up to `threads` threads, and keeps the order.
pub fn map<'a, T: Sync, R: Send>(
    items: &'a [T],
    threads: usize,
    work: impl Fn(&'a T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take_one = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        items.get(index).map(|item| (index, work(item)))
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| std::iter::from_fn(take_one).collect::<Vec<_>>());
        let workers: Vec<_> = (0..threads.min(items.len())).map(spawn).collect();
        let joined = workers.into_iter().map(thread::ScopedJoinHandle::join);
        joined.flat_map(|done| done.unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
    });
    results.sort_by_key(|result| result.0);
    results.into_iter().map(|result| result.1).collect()
}
