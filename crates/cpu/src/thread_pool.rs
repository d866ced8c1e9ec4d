//! A pool of persistent threads that runs one parallel job at a time. A job is a range of work
//! items.
//!
//! Each thread first works through its own contiguous range of the items, without contention, and
//! then steals from the other threads' ranges. A job ends when its items are done and has no
//! barrier, so a descheduled thread delays only the few items that it has claimed.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use quantmill_graph::{Error, Result};

use crate::memory::HostBuffer;

/// The size of each thread's own scratch memory.
pub const SCRATCH_BYTES: usize = 512 << 10;

/// How long a waiting thread spins: longer than most gaps within a step.
const SPIN: Duration = Duration::from_micros(30);

/// How long it then yields before it sleeps: longer than the gap between steps.
const YIELD: Duration = Duration::from_micros(300);

/// How long it yields while a GPU has its turn in a step. In a virtual machine, waking all threads
/// and spreading them over the cores again can take milliseconds.
const YIELD_TO_GPU: Duration = Duration::from_millis(10);

/// Processes a range of items, with the scratch memory of its thread.
type JobFn<'a> = dyn Fn(Range<usize>, &mut HostBuffer) + Sync + 'a;

pub struct ThreadPool {
    queue: Arc<JobQueue>,
    workers: Vec<JoinHandle<()>>,
    /// The scratch memory of the thread that calls [`ThreadPool::run`]. Its lock also keeps jobs
    /// from overlapping.
    caller_scratch: Mutex<HostBuffer>,
}

/// The current job, shared by all threads.
struct JobQueue {
    /// The work and its item count. Written only while no item is unfinished.
    job: UnsafeCell<(&'static JobFn<'static>, usize)>,
    /// Incremented for each new job.
    generation: AtomicUsize,
    /// One for each thread.
    items_left: Vec<ItemsLeft>,
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closed: AtomicBool,
    /// Whether the jobs take turns with a GPU's work.
    takes_turns: AtomicBool,
    posted: Notifier,
    finished: Notifier,
}

/// How many items at the end of one thread's range are unclaimed. It has its own cache line, to
/// avoid false sharing.
#[derive(Default)]
#[repr(align(128))]
struct ItemsLeft(AtomicUsize);

// SAFETY: `job` is read only by a thread that holds unfinished items, and never written meanwhile.
unsafe impl Sync for JobQueue {}

impl ThreadPool {
    /// Starts `threads - 1` workers. The thread that calls [`ThreadPool::run`] is the remaining
    /// one.
    pub fn new(threads: usize) -> Result<Self> {
        let scratch = || HostBuffer::zeroed("a thread's scratch", SCRATCH_BYTES);
        let queue = Arc::new(JobQueue {
            job: UnsafeCell::new((&|_, _| {}, 0)),
            generation: AtomicUsize::new(0),
            items_left: (0..threads).map(|_| ItemsLeft::default()).collect(),
            unfinished: AtomicUsize::new(0),
            panic: Mutex::new(None),
            closed: AtomicBool::new(false),
            takes_turns: AtomicBool::new(false),
            posted: Notifier::default(),
            finished: Notifier::default(),
        });
        let mut pool = Self { queue, workers: vec![], caller_scratch: Mutex::new(scratch()?) };
        for index in 1..threads {
            let (queue, mut scratch) = (Arc::clone(&pool.queue), scratch()?);
            let builder = thread::Builder::new().name(format!("quantmill-{index}"));
            let worker =
                builder.spawn(move || queue.worker_loop(index, &mut scratch)).map_err(|error| {
                    let reason = format!("thread {index} of {threads} did not start ({error})");
                    Error::Unavailable { device: "cpu".into(), reason: reason + "; ask for fewer" }
                })?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.queue.items_left.len()
    }

    /// Says whether the next jobs take turns with a GPU's work, which workers then stay awake for.
    pub fn set_takes_turns(&self, takes_turns: bool) {
        self.queue.takes_turns.store(takes_turns, Release);
    }

    /// Calls `work` on ranges that cover `0..count` once, on all threads or, if `shared` is false,
    /// on this one alone.
    pub fn run(&self, count: usize, shared: bool, work: &JobFn) {
        let (queue, mut scratch) = (&*self.queue, lock(&self.caller_scratch));
        if !shared || count <= 1 || self.workers.is_empty() {
            return work(0..count, &mut scratch);
        }
        // SAFETY: no item is unfinished, so nothing reads the job. The reference is used only for
        // unfinished items, and this call outlasts them, even if one panics.
        unsafe { *queue.job.get() = (std::mem::transmute::<&JobFn, &'static JobFn>(work), count) };
        queue.unfinished.store(count, SeqCst);
        for (thread, items) in queue.items_left.iter().enumerate() {
            items.0.store(queue.start(thread + 1, count) - queue.start(thread, count), Release);
        }
        queue.generation.fetch_add(1, SeqCst);
        queue.posted.notify();
        queue.drain(0, &mut scratch);
        queue.finished.wait_until(YIELD, || queue.unfinished.load(SeqCst) == 0);
        if let Some(panic) = lock(&queue.panic).take() {
            resume_unwind(panic);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.queue.closed.store(true, SeqCst);
        self.queue.posted.notify();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl JobQueue {
    fn worker_loop(&self, thread: usize, scratch: &mut HostBuffer) {
        while !self.closed.load(SeqCst) {
            let seen = self.generation.load(SeqCst);
            self.drain(thread, scratch);
            let awake = if self.takes_turns.load(SeqCst) { YIELD_TO_GPU } else { YIELD };
            let has_news = || self.generation.load(SeqCst) != seen || self.closed.load(SeqCst);
            self.posted.wait_until(awake, has_news);
        }
    }

    /// The first item of a thread's range.
    fn start(&self, thread: usize, count: usize) -> usize {
        (thread * count).div_ceil(self.items_left.len())
    }

    /// Claims and processes items until none is left. Claims shrink as a range runs out, so that
    /// the threads finish together.
    fn drain(&self, thread: usize, scratch: &mut HostBuffer) {
        let claim_size = |left: usize| left.div_ceil(8);
        let claim = |left| (left > 0).then(|| left - claim_size(left));
        let mut done = 0;
        for owner in (thread..self.items_left.len()).chain(0..thread) {
            while let Ok(left) = self.items_left[owner].0.fetch_update(SeqCst, SeqCst, claim) {
                // SAFETY: this thread holds unfinished items.
                let (work, count) = unsafe { *self.job.get() };
                let first = self.start(owner + 1, count) - left;
                let items = first..first + claim_size(left);
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(items, scratch))) {
                    *lock(&self.panic) = Some(panic);
                }
                done += claim_size(left);
            }
        }
        if done > 0 && self.unfinished.fetch_sub(done, SeqCst) == done {
            self.finished.notify();
        }
    }
}

/// Lets threads wait for a condition on atomics, with no system call while none of them sleeps.
#[derive(Default)]
#[repr(align(128))]
struct Notifier {
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl Notifier {
    fn wait_until(&self, awake: Duration, condition: impl Fn() -> bool) {
        let started = Instant::now();
        while !condition() {
            match started.elapsed() {
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited < awake => thread::yield_now(),
                _ => {
                    self.sleepers.fetch_add(1, SeqCst);
                    drop(self.condvar.wait_while(lock(&self.mutex), |()| !condition()));
                    self.sleepers.fetch_sub(1, SeqCst);
                    return;
                }
            }
        }
    }

    /// To be called after making the condition true.
    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.condvar.notify_all();
        }
    }
}

/// Locks a mutex and ignores poisoning. Use it only for data that a panic cannot leave invalid.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_done_once_whether_workers_spin_or_sleep() {
        let pool = ThreadPool::new(5).unwrap();
        for count in (0..2000).map(|job| job % 67) {
            let visits: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, true, &|items, _| {
                items.for_each(|item| _ = visits[item].fetch_add(1, SeqCst));
            });
            assert!(visits.iter().all(|visits| visits.load(SeqCst) == 1));
            if count == 2 {
                thread::sleep(2 * YIELD);
            }
        }
    }

    #[test]
    fn idle_workers_sleep_and_wake_for_the_next_job() {
        let pool = ThreadPool::new(3).unwrap();
        pool.set_takes_turns(true);
        pool.run(3, true, &|_, _| {});
        let deadline = Instant::now() + Duration::from_secs(20);
        while pool.queue.posted.sleepers.load(SeqCst) < 2 {
            assert!(Instant::now() < deadline, "the workers never slept");
            thread::sleep(YIELD);
        }
        let arrived = AtomicUsize::new(0);
        pool.run(3, true, &|_, _| {
            arrived.fetch_add(1, SeqCst);
            while arrived.load(SeqCst) < 3 {
                assert!(Instant::now() < deadline, "a worker never woke");
                thread::yield_now();
            }
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_stays_usable() {
        let pool = ThreadPool::new(3).unwrap();
        let failing = || pool.run(50, true, &|items, _| assert!(!items.contains(&40)));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let done = AtomicUsize::new(0);
        pool.run(50, true, &|items, _| _ = done.fetch_add(items.len(), SeqCst));
        assert_eq!(done.load(SeqCst), 50);
    }
}
