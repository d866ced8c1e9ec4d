//! Runs a template within bounds on its work, its stack and its time: it is a stranger's program.

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use minijinja::{Environment, Value};

use crate::{Error, Result};

/// The work after which a template is taken to be stuck. A unit is one instruction, or 64 bytes
/// that it reads or makes, so this bounds its memory too.
pub const FUEL: u64 = 2_000_000;

/// Enough for a usual chat. It is tried first, since it needs a far smaller stack.
const USUAL_FUEL: u64 = FUEL / 32;

/// A template can spend its fuel on nesting one value, and to drop, hash or print that recurses.
/// Only the part of a stack that is used takes memory.
const STACK_BYTES_PER_FUEL: usize = 1024;

/// For the work that takes no fuel, such as walking a long chain of lazy lists.
const SECONDS: u64 = 10;

#[derive(Clone, Debug, Default)]
pub struct Pen {
    /// A rendering that ran out of time. It cannot be stopped, so no other starts until it ends.
    overdue: Arc<Mutex<Option<JoinHandle<()>>>>,
}

impl Pen {
    pub fn render(
        &self,
        environment: &Environment<'static>,
        name: &'static str,
        context: &Value,
    ) -> Result<String> {
        let within = |fuel: u64| {
            let (mut environment, context) = (environment.clone(), context.clone());
            environment.set_fuel(Some(fuel));
            let render = move || Ok(environment.get_template(name)?.render(context)?);
            self.run(fuel as usize * STACK_BYTES_PER_FUEL, render)
        };
        match within(USUAL_FUEL) {
            Err(Error::TemplateWork { .. }) => within(FUEL),
            outcome => outcome,
        }
    }

    fn run(
        &self,
        stack: usize,
        work: impl FnOnce() -> Result<String> + Send + 'static,
    ) -> Result<String> {
        let overdue = || self.overdue.lock().unwrap_or_else(PoisonError::into_inner);
        let late = || Error::Template(format!("it takes more than the limit of {SECONDS} seconds"));
        if overdue().as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Err(late());
        }
        let (sender, outcome) = mpsc::channel();
        let thread =
            thread::Builder::new().stack_size(stack).spawn(move || _ = sender.send(work()));
        let thread = thread.map_err(|error| Error::Template(format!("it has no room: {error}")))?;
        match outcome.recv_timeout(Duration::from_secs(SECONDS)) {
            Ok(outcome) => outcome,
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(Error::Template("it panicked".into())),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                *overdue() = Some(thread);
                Err(late())
            }
        }
    }
}
