//! Which requests run, and which wait for a place or for pages.
//!
//! Groups share the places. The next request to start is that of the group with the fewest running,
//! and among those the one whose turn came first. If there is no room for it, a group that has at
//! least two more running gives up its youngest request.
//!
//! A request starts only with pages for all its tokens. When a completion outgrows the pages that are
//! left, the youngest request of the largest group is preempted: it gives up its own and waits again.
//! The oldest is never preempted, and fits on its own, so every request comes to an end.

use std::collections::{HashMap, HashSet};

use super::Scheduler;
use crate::RequestGroup;
use crate::task::Task;

/// What came of one pass over the waiting requests.
enum Admission {
    Started,
    /// The running request with this index should make way.
    Preempt(usize),
    Done,
}

impl Scheduler {
    /// Finds pages for the newest token of every running request, by preemption if need be. No step
    /// may be in flight.
    pub(super) fn make_room(&mut self) {
        while !self.reserve_next_tokens()
            && let Some((index, _)) = self.first_to_yield()
        {
            self.preempt(index);
        }
    }

    /// Whether every running request has pages for its newest token.
    pub(super) fn reserve_next_tokens(&mut self) -> bool {
        self.running.iter_mut().all(|task| {
            let rows = task.rows();
            self.cache.pages.reserve(&mut task.pages, rows)
        })
    }

    /// Starts all requests that can start. Returns false if one needs a preemption, which has to wait
    /// for the step in flight.
    pub(super) fn admit(&mut self) -> bool {
        self.running.iter_mut().for_each(|task| task.awaited_by = None);
        loop {
            match self.admit_one() {
                Admission::Started => {}
                Admission::Preempt(index) if self.in_flight.is_empty() => self.preempt(index),
                Admission::Preempt(_) => return false,
                Admission::Done => return true,
            }
        }
    }

    fn admit_one(&mut self) -> Admission {
        let has_place = self.running.len() < self.limits.sequences;
        let mut is_overtaking = false;
        for (places, index) in self.candidates() {
            let next = &self.waiting[index];
            if let Some(leader) = self.running.iter_mut().find(|it| it.is_computing_prefix_of(next))
            {
                let rows = next.rows().saturating_sub(leader.scheduled);
                leader.awaited_by = Some(leader.awaited_by.map_or(rows, |it| it.min(rows)));
                continue;
            }
            if is_overtaking && (places > 0 || next.rows() > self.cache.pages.free_tokens()) {
                continue;
            }
            if has_place && self.cache.start(&mut self.waiting[index]) {
                self.start(index);
                return Admission::Started;
            }
            if let Some((victim, _)) = self.first_to_yield().filter(|&(_, most)| most > places + 1)
            {
                return Admission::Preempt(victim);
            }
            // Smaller requests may use the pages that are too few for this one, but only until all
            // that came before it have ended. Otherwise it might never start.
            let turn = self.waiting[index].turn;
            is_overtaking = has_place && self.running.iter().any(|task| task.turn < turn);
            if !is_overtaking {
                break;
            }
        }
        Admission::Done
    }

    /// The first waiting request of each group, in the order in which they may start: how many of
    /// its group are running, and its index.
    fn candidates(&self) -> Vec<(usize, usize)> {
        if self.waiting.is_empty() {
            return vec![];
        }
        let (places, mut seen) = (self.places(), HashSet::new());
        let firsts = self.waiting.iter().enumerate().filter(|(_, task)| seen.insert(task.group));
        let count = |task: &Task| places.get(&task.group).copied().unwrap_or(0);
        let mut candidates = Vec::from_iter(firsts.map(|(index, task)| (count(task), index)));
        candidates.sort_by_key(|&(places, index)| (places, self.waiting[index].turn));
        candidates
    }

    /// How many requests of each group are running.
    fn places(&self) -> HashMap<RequestGroup, usize> {
        let mut places = HashMap::new();
        self.running.iter().for_each(|task| *places.entry(task.group).or_default() += 1);
        places
    }

    /// The index of the youngest running request of the largest group, and that group's places.
    fn first_to_yield(&self) -> Option<(usize, usize)> {
        let places = self.places();
        let sizes = self.running.iter().map(|task| places[&task.group]);
        sizes.enumerate().max_by_key(|&(index, size)| (size, index))
    }

    /// Moves a request that has its pages to those that run. The rest of its group goes to the back
    /// of the queue.
    fn start(&mut self, index: usize) {
        let (task, turn) = (self.waiting.remove(index), self.tick());
        self.waiting.iter_mut().filter(|it| it.group == task.group).for_each(|it| it.turn = turn);
        insert_by_age(&mut self.running, task);
    }

    fn preempt(&mut self, index: usize) {
        let mut task = self.running.remove(index);
        task.expected_cached = task.pages.cached;
        self.cache.close(&mut task);
        insert_by_age(&mut self.waiting, task);
        self.preemptions += 1;
    }
}

pub(super) fn insert_by_age(tasks: &mut Vec<Task>, task: Task) {
    tasks.insert(tasks.partition_point(|other| other.id.0 < task.id.0), task);
}
