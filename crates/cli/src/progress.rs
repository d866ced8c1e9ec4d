//! Shows what the library reports of its work.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use quantmill::{Observer, Progress};

use crate::output::{StatusLine, escape_controls, note};

const BAR_WIDTH: usize = 24;

/// Shows downloads and notes. The rest goes on a line that is rewritten, and erased at the end.
pub fn observer() -> Observer {
    let (downloads, line) = (download_observer(), StatusLine::new());
    Observer::new(move |progress| {
        let bar =
            |done: f32| format!("[{:<BAR_WIDTH$}]", "#".repeat((done * BAR_WIDTH as f32) as usize));
        match progress {
            Progress::Note(text) => {
                line.set("");
                note(text);
            }
            Progress::Loading(_, 1.0) => line.set(""),
            Progress::Loading(part, done) => {
                line.set(format_args!("{} loading the {part}", bar(done)))
            }
            Progress::Denoising(step, steps) if step == steps => line.set(""),
            Progress::Denoising(step, steps) => {
                line.set(format_args!("{} step {step} of {steps}", bar(step as f32 / steps as f32)))
            }
            Progress::Writing(name, index, count) => {
                line.set(format_args!("{} of {count}: {name}", index + 1))
            }
            Progress::Verifying(name) => line.set(format_args!("verifying {name}")),
            other => _ = downloads.tell(other),
        }
        ControlFlow::Continue(())
    })
}

/// Shows each download as a bar on a terminal, and as one plain line elsewhere.
pub fn download_observer() -> Observer {
    let current = Mutex::new(None);
    Observer::new(move |progress| {
        match progress {
            Progress::Waiting(reason) => note(reason),
            Progress::Downloading(file, done, bytes) => {
                let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
                current.get_or_insert_with(|| bar(file, done, bytes)).set_position(done);
                current.take_if(|_| done >= bytes).inspect(ProgressBar::finish);
            }
            _ => {}
        }
        ControlFlow::Continue(())
    })
}

fn bar(file: &str, done: u64, bytes: u64) -> ProgressBar {
    if !io::stderr().is_terminal() {
        let verb = if done == 0 { "downloading" } else { "resuming" };
        note(format_args!("{verb} {file} ({})", HumanBytes(bytes)));
    }
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    ProgressBar::new(bytes)
        .with_style(style.expect("the template is valid"))
        .with_message(escape_controls(file))
        .with_position(done)
}
