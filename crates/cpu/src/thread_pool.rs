//! Persistent threads that share out the items of one job at a time.
//!
//! Each thread is dealt one stretch of the items, which it streams through without contention, and
//! then helps with the others'. A job ends when its items are done, not when every thread has
//! shown up, so a thread that the system has set aside delays only the few items that it holds.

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

use crate::memory::Memory;

/// The size of each thread's own scratch memory.
pub const SCRATCH_BYTES: usize = 512 << 10;

/// How long a waiting thread keeps its core: longer than most gaps within a step.
const SPIN: Duration = Duration::from_micros(30);

/// How long it stays awake, giving way to any other thread: longer than the gap between steps.
const YIELD: Duration = Duration::from_micros(300);

/// Does a range of items, with the scratch memory of its thread.
type Work<'a> = dyn Fn(Range<usize>, &mut Memory) + Sync + 'a;

pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// The scratch of the thread that posts a job. Holding it is the right to post one.
    poster: Mutex<Memory>,
}

/// Where jobs are posted.
struct Board {
    /// The work and its item count. Written only while no item is unfinished.
    job: UnsafeCell<(&'static Work<'static>, usize)>,
    /// Counts the jobs.
    serial: AtomicUsize,
    /// One for each thread.
    stretches: Vec<Stretch>,
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closed: AtomicBool,
    posted: Signal,
    finished: Signal,
}

/// How many items at the end of a stretch are unclaimed, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Stretch(AtomicUsize);

// SAFETY: `job` is read only by a thread that holds unfinished items, and never written meanwhile.
unsafe impl Sync for Board {}

impl Pool {
    /// Starts all but one of the threads. Whoever posts a job is the last.
    pub fn new(threads: usize) -> Result<Self> {
        let scratch = || Memory::zeroed("a thread's scratch", SCRATCH_BYTES);
        let board = Arc::new(Board {
            job: UnsafeCell::new((&|_, _| {}, 0)),
            serial: AtomicUsize::new(0),
            stretches: (0..threads).map(|_| Stretch::default()).collect(),
            unfinished: AtomicUsize::new(0),
            panic: Mutex::new(None),
            closed: AtomicBool::new(false),
            posted: Signal::default(),
            finished: Signal::default(),
        });
        let mut pool = Self { board, workers: vec![], poster: Mutex::new(scratch()?) };
        for index in 1..threads {
            let (board, mut scratch) = (Arc::clone(&pool.board), scratch()?);
            let builder = thread::Builder::new().name(format!("quantmill-{index}"));
            let worker =
                builder.spawn(move || board.serve(index, &mut scratch)).map_err(|error| {
                    let reason = format!("thread {index} of {threads} did not start ({error})");
                    Error::Unavailable { device: "cpu".into(), reason: reason + "; ask for fewer" }
                })?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.stretches.len()
    }

    /// Calls `work` on ranges that cover `0..count` once, on all threads or, if `shared` is false,
    /// on this one alone.
    pub fn run(&self, count: usize, shared: bool, work: &Work) {
        let (board, mut scratch) = (&*self.board, lock(&self.poster));
        if !shared || count <= 1 || self.workers.is_empty() {
            return work(0..count, &mut scratch);
        }
        // SAFETY: no item is unfinished, so nothing reads the job. The reference is used only for
        // unfinished items, and this call outlasts them, even if one panics.
        unsafe { *board.job.get() = (std::mem::transmute::<&Work, &'static Work>(work), count) };
        board.unfinished.store(count, SeqCst);
        for (thread, stretch) in board.stretches.iter().enumerate() {
            stretch.0.store(board.start(thread + 1, count) - board.start(thread, count), Release);
        }
        board.serial.fetch_add(1, SeqCst);
        board.posted.notify();
        board.help(0, &mut scratch);
        board.finished.wait_until(|| board.unfinished.load(SeqCst) == 0);
        if let Some(panic) = lock(&board.panic).take() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        self.board.posted.notify();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Board {
    fn serve(&self, thread: usize, scratch: &mut Memory) {
        while !self.closed.load(SeqCst) {
            let seen = self.serial.load(SeqCst);
            self.help(thread, scratch);
            self.posted.wait_until(|| self.serial.load(SeqCst) != seen || self.closed.load(SeqCst));
        }
    }

    /// The first item of a thread's stretch.
    fn start(&self, thread: usize, count: usize) -> usize {
        (thread * count).div_ceil(self.stretches.len())
    }

    /// Claims and does items until none is left. Claims shrink as a stretch runs out, so that the
    /// threads finish together.
    fn help(&self, thread: usize, scratch: &mut Memory) {
        let share = |left: usize| left.div_ceil(8);
        let claim = |left| (left > 0).then(|| left - share(left));
        let mut done = 0;
        for owner in (thread..self.stretches.len()).chain(0..thread) {
            while let Ok(left) = self.stretches[owner].0.fetch_update(SeqCst, SeqCst, claim) {
                // SAFETY: this thread holds unfinished items.
                let (work, count) = unsafe { *self.job.get() };
                let first = self.start(owner + 1, count) - left;
                let items = first..first + share(left);
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(items, scratch))) {
                    *lock(&self.panic) = Some(panic);
                }
                done += share(left);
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
struct Signal {
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl Signal {
    fn wait_until(&self, condition: impl Fn() -> bool) {
        let started = Instant::now();
        while !condition() {
            match started.elapsed() {
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited < YIELD => thread::yield_now(),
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

/// Locks data that a panic cannot leave invalid.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_done_once_whether_workers_spin_or_sleep() {
        let pool = Pool::new(5).unwrap();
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
        let pool = Pool::new(3).unwrap();
        let deadline = Instant::now() + Duration::from_secs(20);
        while pool.board.posted.sleepers.load(SeqCst) < 2 {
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
    fn a_panic_reaches_the_poster_and_spares_the_pool() {
        let pool = Pool::new(3).unwrap();
        let failing = || pool.run(50, true, &|items, _| assert!(!items.contains(&40)));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let done = AtomicUsize::new(0);
        pool.run(50, true, &|items, _| _ = done.fetch_add(items.len(), SeqCst));
        assert_eq!(done.load(SeqCst), 50);
    }
}
