//! Handles Ctrl-C, SIGTERM and SIGHUP.
//!
//! A signal ends the process, unless a [`CtrlCGuard`] is catching Ctrl-C. A signal that was ignored
//! when the process started, as under `nohup` or a shell's `&`, stays ignored: no handler is
//! installed for it.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

const SIGINT: i32 = 2;

/// What the handler has to know.
struct State {
    is_installed: bool,
    /// A temporary file to remove before exiting.
    unfinished: Option<PathBuf>,
    /// Whether the next Ctrl-C only clears this flag.
    is_catching: bool,
}

static STATE: Mutex<State> =
    Mutex::new(State { is_installed: false, unfinished: None, is_catching: false });

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks the state, and installs the handler if that has not been done.
fn handled_state() -> io::Result<MutexGuard<'static, State>> {
    let mut state = state();
    if !state.is_installed {
        install()?;
        state.is_installed = true;
    }
    Ok(state)
}

/// Runs on a thread of its own, so it may lock and allocate.
fn handle(signal: i32) {
    let mut state = state();
    if signal == SIGINT && std::mem::take(&mut state.is_catching) {
        return;
    }
    drop(state.unfinished.take().map(fs::remove_file));
    // What a shell reports for a process that this signal killed.
    std::process::exit(128 + signal);
}

/// While this lives, the first Ctrl-C is only recorded. A second one ends the process.
pub struct CtrlCGuard(());

impl CtrlCGuard {
    pub fn ctrl_c() -> io::Result<Self> {
        handled_state()?.is_catching = true;
        Ok(Self(()))
    }

    pub fn has_caught(&self) -> bool {
        !state().is_catching
    }
}

impl Drop for CtrlCGuard {
    fn drop(&mut self) {
        state().is_catching = false;
    }
}

/// A path that is removed when this is dropped, or when a signal ends the process.
pub struct TempFileGuard(());

impl TempFileGuard {
    pub fn new(path: PathBuf) -> io::Result<Self> {
        handled_state()?.unfinished = Some(path);
        Ok(Self(()))
    }
}

impl Drop for TempFileGuard {
    fn drop(&mut self) {
        // If the file has been renamed, this fails harmlessly.
        drop(state().unfinished.take().map(fs::remove_file));
    }
}

/// Whether the process was started with Ctrl-C ignored.
pub fn ignores_ctrl_c() -> bool {
    is_ignored(SIGINT)
}

#[cfg(unix)]
fn install() -> io::Result<()> {
    let wanted = [libc::SIGHUP, SIGINT, libc::SIGTERM].into_iter().filter(|&it| !is_ignored(it));
    let mut signals = signal_hook::iterator::Signals::new(wanted)?;
    std::thread::Builder::new().spawn(move || signals.forever().for_each(handle)).map(drop)
}

#[cfg(unix)]
#[allow(unsafe_code, reason = "no safe interface reads a signal's action without changing it")]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`. Given no new action, the call only writes the
    // current one to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(not(unix))]
fn install() -> io::Result<()> {
    ctrlc::set_handler(|| handle(SIGINT)).map_err(io::Error::other)
}

/// Windows itself withholds Ctrl-C from the handlers of a process that ignores it.
#[cfg(not(unix))]
fn is_ignored(_signal: i32) -> bool {
    false
}
