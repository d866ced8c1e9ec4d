//! Renders a template within limits on work, stack and time, since it is untrusted code.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, ErrorKind, State, Value};

use super::python::{self, invalid};
use super::text::MAX_DEPTH;
use crate::{Error, Result};

/// The fuel for a short chat. One unit is an instruction, or 64 bytes read or produced, so fuel
/// also limits memory.
const FUEL: u64 = 2_000_000;

/// The most fuel for a chat of any length.
const MAX_FUEL: u64 = 500_000_000;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The stack for the interpreter itself, and for values as deep as a chat's.
const BASE_STACK: usize = 8 << 20;

/// Dropping, hashing or printing a value recurses, and takes less than this for each of its levels.
const STACK_PER_LEVEL: usize = 1024;

/// Published templates need 8 to 65 MiB. Only the part that is touched takes memory.
const MAX_STACK: usize = 512 << 20;

/// minijinja's limit on nested scopes, of which a call of a macro takes five.
const MAX_SCOPES: usize = 500;

/// How many levels a template's tags can add to a value. A loop's variables do not outlive its
/// turn, and what goes into a namespace is checked, so only recursion can add the same levels
/// again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Nesting {
    /// The sum over the tags that bind names.
    pub bound: usize,
    /// The most in any other tag, whose values can only be passed to a macro.
    pub passed: usize,
    pub has_recursive_loop: bool,
}

/// A stack that the deepest value of a template cannot overflow.
pub fn stack_for(nesting: Nesting) -> Result<usize> {
    let recursions = if nesting.has_recursive_loop { MAX_SCOPES } else { MAX_SCOPES / 5 };
    let (levels, per_level) = (nesting.bound + nesting.passed, recursions * STACK_PER_LEVEL);
    match (MAX_STACK - BASE_STACK) / per_level {
        limit if levels > limit => Err(Error::Template(format!(
            "it has over {limit} assignments, loops, and brackets and filters within them"
        ))),
        _ => Ok(BASE_STACK + levels * per_level),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    stack: usize,
    fuel: u64,
    time: Duration,
}

impl Limits {
    /// The limits for a chat of this size. Published templates take quadratic work: for each
    /// message, some look through all others, and some copy all the text so far.
    pub fn new(stack: usize, messages: usize, bytes: usize) -> Self {
        let (messages, bytes) = (messages as u64, bytes as u64);
        let fuel = messages.saturating_mul(8 * messages + bytes / 4).saturating_add(bytes);
        Self { stack, fuel: fuel.clamp(FUEL, MAX_FUEL), time: TIMEOUT }
    }
}

/// Renders on a thread of its own. If that runs out of time, it is told to stop and not waited for.
pub fn render(
    mut environment: Environment<'static>,
    name: &'static str,
    context: Value,
    limits: Limits,
) -> Result<String> {
    let is_late = Arc::new(AtomicBool::new(false));
    let check_time = {
        let is_late = is_late.clone();
        move || {
            if is_late.load(Ordering::Relaxed) { Err(invalid("out of time")) } else { Ok(false) }
        }
    };
    environment.add_function("check_time", check_time);
    environment.add_filter("stored", |state: &State, value: Value| copy(state, value, 0));
    environment.set_fuel(Some(limits.fuel));
    let work = move || {
        environment.get_template(name)?.render(context).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => Error::TemplateWork { limit: limits.fuel },
            _ => error.into(),
        })
    };
    let (sender, outcome) = mpsc::channel();
    let thread =
        thread::Builder::new().stack_size(limits.stack).spawn(move || _ = sender.send(work()));
    let thread = thread.map_err(Error::Thread)?;
    match outcome.recv_timeout(limits.time) {
        Ok(outcome) => {
            // Its stack must be gone before the next rendering reserves another.
            _ = thread.join();
            outcome
        }
        Err(mpsc::RecvTimeoutError::Disconnected) => Err(Error::Template("it panicked".into())),
        Err(mpsc::RecvTimeoutError::Timeout) => {
            is_late.store(true, Ordering::Relaxed);
            Err(Error::TemplateTime { seconds: limits.time.as_secs() })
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
    fn a_rendering_that_runs_out_of_time_stops_and_fails_no_other() {
        let looping = "{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}";
        let recursing =
            "{% macro f(d) %}{{ f(d - 1) ~ f(d - 1) if d else '' }}{% endmacro %}{{ f(n % 60) }}";
        for source in [looping, recursing] {
            let template = crate::Template::new(&format!("{source}done")).unwrap();
            // Each rendering holds this until its thread ends.
            let witness = Arc::new(vec![Value::from(0)]);
            let run = |n: u32, time| {
                let held = Value::from_dyn_object(witness.clone());
                let context = Value::from_pairs([("n", n.into()), ("held", held)]);
                let limits = Limits { stack: template.stack, fuel: 1 << 50, time };
                render(template.environment.clone(), super::super::DEFAULT, context, limits)
            };
            for _ in 0..8 {
                assert!(matches!(run(99_959, Duration::ZERO), Err(Error::TemplateTime { .. })));
                assert_eq!(run(1, TIMEOUT).unwrap(), "done");
            }
            assert!((0..10_000).any(|_| {
                thread::sleep(Duration::from_millis(1));
                Arc::strong_count(&witness) == 1
            }));
        }
    }
}
