//! Runs a template within bounds on its work, its stack and its time: it is a stranger's program.

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, ErrorKind, State, Value};

use super::python::{self, invalid};
use super::text::MAX_DEPTH;
use crate::{Error, Result};

/// The work after which a template is taken to be stuck on a short chat. A unit is one instruction,
/// or 64 bytes that it reads or makes, so this bounds its memory too.
const FUEL: u64 = 2_000_000;

/// Enough for a usual chat. It is tried first, since it needs a far smaller stack.
const USUAL_FUEL: u64 = FUEL / 32;

/// The most that any chat gets.
const MAX_FUEL: u64 = 500_000_000;

/// A template can spend its fuel on nesting one value, and to drop, hash or print that recurses.
/// Only the part of a stack that is used takes memory.
const STACK_BYTES_PER_FUEL: usize = 1024;

/// For the work that takes no fuel, such as walking a long chain of lazy lists.
const TIME: Duration = Duration::from_secs(10);

/// A rendering that runs out of time cannot be stopped. While this many go on, no other starts.
const MAX_OVERDUE: usize = 4;

/// The fuel for a chat of this size. Published templates take quadratic work: for each message, some
/// look through all others, and some copy all the text so far.
pub fn fuel_for(messages: usize, bytes: usize) -> u64 {
    let (messages, bytes) = (messages as u64, bytes as u64);
    let more = messages.saturating_mul(8 * messages + bytes / 4).saturating_add(bytes);
    more.clamp(FUEL, MAX_FUEL)
}

#[derive(Clone, Debug, Default)]
pub struct Pen {
    /// The renderings that ran out of time.
    overdue: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

impl Pen {
    pub fn render(
        &self,
        environment: &Environment<'static>,
        name: &'static str,
        context: &Value,
        limit: u64,
    ) -> Result<String> {
        let within = |fuel: u64| {
            let (mut environment, context) = (environment.clone(), context.clone());
            environment.set_fuel(Some(fuel));
            // No stack is large enough for what more fuel could nest. A loop can go on nesting a
            // value only by storing it in a namespace, so the depth is bounded there instead.
            if fuel > FUEL {
                environment
                    .add_filter("stored", |state: &State, value: Value| copy(state, value, 0));
            }
            let render = move || {
                let text = environment.get_template(name)?.render(context);
                text.map_err(|error| match error.kind() {
                    ErrorKind::OutOfFuel => Error::TemplateWork { limit: fuel },
                    _ => error.into(),
                })
            };
            self.run(fuel.min(FUEL) as usize * STACK_BYTES_PER_FUEL, TIME, render)
        };
        let mut outcome = within(USUAL_FUEL);
        for fuel in [FUEL, limit] {
            if matches!(outcome, Err(Error::TemplateWork { limit: spent }) if spent < fuel) {
                outcome = within(fuel);
            }
        }
        outcome
    }

    fn run(
        &self,
        stack: usize,
        time: Duration,
        work: impl FnOnce() -> Result<String> + Send + 'static,
    ) -> Result<String> {
        let overdue = || self.overdue.lock().unwrap_or_else(PoisonError::into_inner);
        let late = format!("takes more than the limit of {} seconds", time.as_secs());
        overdue().retain(|thread| !thread.is_finished());
        if overdue().len() >= MAX_OVERDUE {
            return Err(Error::Template(format!(
                "it is still at work on chats for which it {late}"
            )));
        }
        let (sender, outcome) = mpsc::channel();
        let thread =
            thread::Builder::new().stack_size(stack).spawn(move || _ = sender.send(work()));
        let thread = thread.map_err(|error| Error::Template(format!("it has no room: {error}")))?;
        match outcome.recv_timeout(time) {
            Ok(outcome) => outcome,
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(Error::Template("it panicked".into())),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                overdue().push(thread);
                Err(Error::Template(format!("it {late}")))
            }
        }
    }
}

/// A copy in plain lists and maps. Unlike a lazy list, it cannot hide how deep it is.
fn copy(state: &State, value: Value, depth: usize) -> python::Result<Value> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep")));
    }
    state.consume_fuel(1)?;
    let inner = |item: Value| copy(state, item, depth + 1);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(inner).collect::<python::Result<Vec<_>>>()?;
            Ok(if value.is_tuple() { Tuple::from(items).into() } else { items.into() })
        }
        ValueKind::Map => {
            let field = |key: Value| Ok((inner(key.clone())?, inner(value.get_item(&key)?)?));
            let fields = value.try_iter()?.map(field).collect::<python::Result<Vec<_>>>()?;
            Ok(Value::from_pairs(fields))
        }
        _ => Ok(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_overdue_renderings_go_on_at_once() {
        let (pen, gate) = (Pen::default(), Arc::new(Mutex::new(())));
        let quick = || pen.run(1 << 20, TIME, || Ok(String::new()));
        let closed = gate.lock().unwrap();
        for _ in 0..MAX_OVERDUE {
            quick().unwrap();
            let gate = gate.clone();
            let stuck = move || Ok(gate.lock().is_ok().to_string());
            pen.run(1 << 20, Duration::ZERO, stuck).unwrap_err();
        }
        assert!(quick().unwrap_err().to_string().contains("still at work"));
        drop(closed);
        assert!((0..10_000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            quick().is_ok()
        }));
    }
}
