//! Renders a template within limits on work, stack and time, since it is untrusted code.

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, ErrorKind, State, Value};

use super::python::{self, invalid};
use super::text::MAX_DEPTH;
use crate::{Error, Result};

/// The fuel for a short chat. One unit is an instruction, or 64 bytes read or produced, so fuel
/// also limits memory.
const FUEL: u64 = 2_000_000;

/// Enough for most chats. It is tried first because it needs a far smaller stack.
const FIRST_TRY_FUEL: u64 = FUEL / 32;

/// The most fuel for a chat of any length.
const MAX_FUEL: u64 = 500_000_000;

/// A template can spend all its fuel on nesting one value, and dropping, hashing or printing that
/// value recurses. Only the part of the stack that is touched takes memory.
const STACK_BYTES_PER_FUEL: usize = 1024;

/// Limits work that consumes no fuel, such as walking a long chain of lazy lists.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A thread that has timed out cannot be killed. While this many are still running, new renderings
/// are refused.
const MAX_OVERDUE: usize = 4;

/// The fuel for a chat of this size. Published templates take quadratic work: for each message,
/// some look through all others, and some copy all the text so far.
pub fn fuel_for(messages: usize, bytes: usize) -> u64 {
    let (messages, bytes) = (messages as u64, bytes as u64);
    let more = messages.saturating_mul(8 * messages + bytes / 4).saturating_add(bytes);
    more.clamp(FUEL, MAX_FUEL)
}

#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    /// The threads of renderings that timed out.
    overdue: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

impl Sandbox {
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
            // With this much fuel, nesting could overflow any stack. A loop can keep nesting a
            // value only by storing it in a namespace, so the depth is checked there instead.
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
            self.run(fuel.min(FUEL) as usize * STACK_BYTES_PER_FUEL, TIMEOUT, render)
        };
        let mut outcome = within(FIRST_TRY_FUEL);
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

/// A deep copy in plain lists and maps, which checks the depth that a lazy list would hide.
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
        let (sandbox, gate) = (Sandbox::default(), Arc::new(Mutex::new(())));
        let quick = || sandbox.run(1 << 20, TIMEOUT, || Ok(String::new()));
        let closed = gate.lock().unwrap();
        for _ in 0..MAX_OVERDUE {
            quick().unwrap();
            let gate = gate.clone();
            let stuck = move || Ok(gate.lock().is_ok().to_string());
            sandbox.run(1 << 20, Duration::ZERO, stuck).unwrap_err();
        }
        assert!(quick().unwrap_err().to_string().contains("still at work"));
        drop(closed);
        assert!((0..10_000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            quick().is_ok()
        }));
    }
}
