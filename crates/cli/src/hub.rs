//! Finds what a `MODEL` argument names, and shows the progress of any download.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
pub use quantmill::source::Need;
use quantmill::{Observer, Progress, source};

use crate::output::{escape_controls, note};

/// The file or folder that `model` names. A path that exists wins over a hub id.
pub fn resolve(model: &str, need: Need) -> Result<PathBuf> {
    source::resolve(Path::new(model), need, &observer())
}

/// The files that may be the drafter of a GGUF `model`.
pub fn drafters_of(model: &str) -> Vec<PathBuf> {
    source::drafters_of(Path::new(model), &observer())
}

/// The same for its vision tower.
pub fn projectors_of(model: &str) -> Vec<PathBuf> {
    source::projectors_of(Path::new(model), &observer())
}

/// Shows each download as a bar on a terminal, and as one plain line elsewhere.
pub fn observer() -> Observer {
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
