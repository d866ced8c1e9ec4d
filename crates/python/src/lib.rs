//! `quantmill._native`, which the typed module in `package/quantmill` wraps.
//!
//! No call holds the GIL while it works or waits, and each notices Ctrl-C within [`SIGNAL_PERIOD`].

#![cfg(feature = "extension")]
#![forbid(unsafe_code)]

mod images;
mod language;
mod retrieval;

use std::ffi::OsString;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use quantmill::{Device, Observer, Precision, Recipe};

const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// As much as a program's main thread has.
const STACK_BYTES: usize = 8 << 20;

/// The id of the process that has imported the module.
static IMPORTING_PROCESS: LazyLock<u32> = LazyLock::new(std::process::id);

pyo3::create_exception!(quantmill, Error, PyException, "A failure. Its message names the cause.");

fn raise(error: impl ToString) -> PyErr {
    Error::new_err(error.to_string())
}

/// What every kind of model is loaded with.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Loading {
    device: String,
    threads: Option<std::num::NonZeroUsize>,
    nvrtc_roots: Vec<PathBuf>,
    quant: Option<String>,
    exact: bool,
    memory: Option<usize>,
}

impl Loading {
    fn device(&self) -> quantmill::Result<Device> {
        let mut options = quantmill_cli::device_options(&self.nvrtc_roots);
        options.threads = self.threads;
        Device::open_with(&self.device, &options)
    }

    fn recipe(&self) -> quantmill::Result<Option<Recipe>> {
        self.quant.as_deref().map(str::parse).transpose()
    }

    fn precision(&self) -> Precision {
        if self.exact { Precision::Exact } else { Precision::Fast }
    }
}

/// Does `work` on another thread. Ctrl-C returns at once, and makes its observer cancel it.
fn interruptible<T: Send + 'static>(
    py: Python,
    work: impl FnOnce(Observer) -> quantmill::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (is_cancelled, shown) =
        (Arc::new(AtomicBool::new(false)), quantmill_cli::download_observer());
    let flag = Arc::clone(&is_cancelled);
    let observer = Observer::new(move |progress| {
        let goes_on = !flag.load(Ordering::Relaxed) && shown.tell(progress).is_ok();
        if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    let (sender, receiver) = mpsc::channel();
    let job = move || _ = sender.send(work(observer));
    if *IMPORTING_PROCESS == std::process::id() {
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(job)?;
    } else {
        // A forked child has none of the threads of rayon's global pool, and would wait for them
        // for ever. A job that runs in a pool of its own uses that one.
        let pool = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).panic_handler(drop);
        pool.build().map_err(raise)?.spawn(job);
    }
    let outcome = py.detach(move || {
        loop {
            match receiver.recv_timeout(SIGNAL_PERIOD) {
                Ok(result) => return result.map_err(raise),
                Err(RecvTimeoutError::Timeout) => {
                    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))?
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(PyRuntimeError::new_err("quantmill has panicked"));
                }
            }
        }
    });
    is_cancelled.store(true, Ordering::Relaxed);
    outcome
}

/// Runs the command line, and returns its exit status.
#[pyfunction]
fn command(py: Python, args: Vec<OsString>, nvrtc_roots: Vec<PathBuf>) -> u8 {
    let status = py.detach(|| quantmill_cli::main(args, nvrtc_roots));
    // Python's exit does not flush Rust's stdout.
    _ = std::io::stdout().flush();
    status
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    LazyLock::force(&IMPORTING_PROCESS);
    quantmill_cli::show_warnings();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_class::<language::Model>()?;
    module.add_class::<language::Answer>()?;
    module.add_class::<retrieval::Encoder>()?;
    module.add_class::<images::Painter>()
}
