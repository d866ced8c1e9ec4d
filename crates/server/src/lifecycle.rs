//! Starts the server, and shuts it down without losing a request.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use axum::serve::ListenerExt;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::app::{App, PREPARATION_THREADS};
use crate::routes::router;
use crate::worker::Worker;
use crate::{Model, Settings};

/// Enough for tens of thousands of chunks a second. More would only take cores from the model.
const NETWORK_THREADS: usize = 2;

/// The most threads for grammar masks, in addition to those that prepare requests.
const MASK_THREADS: usize = 8;

/// How long the shutdown waits for connections that have no active request.
const LINGER: Duration = Duration::from_secs(5);

/// Serves until `signal` returns, then drains: `/health` fails, the listener closes after
/// [`Settings::drain_delay`], and every request that was accepted is finished. A second signal ends
/// it at once, with an error.
pub fn serve(
    listener: TcpListener,
    model: Model,
    settings: Settings,
    signal: impl AsyncFnMut() -> io::Result<()>,
) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // Without a limit, tokio starts a thread for every mask, and the allocator keeps memory for
    // each.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    runtime.max_blocking_threads(PREPARATION_THREADS + cores.min(MASK_THREADS));
    let runtime = runtime.worker_threads(NETWORK_THREADS).enable_all().build()?;
    let outcome = runtime.block_on(run(listener, model, settings, signal));
    runtime.shutdown_background();
    // The engine must drop its device before the process unloads the driver.
    outcome?.join().map_err(|_| io::Error::other("the engine panicked"))
}

async fn run(
    listener: TcpListener,
    model: Model,
    settings: Settings,
    mut signal: impl AsyncFnMut() -> io::Result<()>,
) -> io::Result<JoinHandle<()>> {
    let (engine, served) = model.split();
    let (running, loopback) =
        (engine.limits().sequences, listener.local_addr()?.ip().is_loopback());
    let (worker, thread) = Worker::start(engine, settings.note)?;
    let app = Arc::new(App::new(settings, served, worker, running, loopback));

    listener.set_nonblocking(true)?;
    // Nagle's algorithm is turned off, so that each token is sent at once.
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|it| _ = it.set_nodelay(true));
    let (close, closed) = oneshot::channel();
    let service = router(app.clone()).into_make_service_with_connect_info::<SocketAddr>();
    let serving = axum::serve(listener, service);
    let serving = serving.with_graceful_shutdown(async { _ = closed.await });
    let stopping = async {
        signal().await?;
        tokio::select! {
            () = drain(&app, close) => Ok(()),
            _ = signal() => Err(io::Error::other("stopped before every request was finished")),
        }
    };
    tokio::select! {
        outcome = serving => outcome.map(|()| thread),
        outcome = stopping => outcome.map(|()| thread),
    }
}

async fn drain(app: &App, close: oneshot::Sender<()>) {
    (app.settings.note)("finishing the requests in hand; a second signal stops at once");
    app.draining.store(true, Ordering::Relaxed);
    sleep(app.settings.drain_delay).await;
    _ = close.send(());
    // The server ends by itself once all connections have, but a client can keep one half open.
    loop {
        let was_idle = app.is_idle();
        sleep(LINGER).await;
        if was_idle && app.is_idle() {
            return;
        }
    }
}

/// Waits for Ctrl-C, or on Unix for SIGTERM too. Pass `ignores_ctrl_c` if the process was started
/// with Ctrl-C ignored, because listening for the signal would undo that.
pub async fn termination(ignores_ctrl_c: bool) -> io::Result<()> {
    let ctrl_c = async {
        if ignores_ctrl_c { std::future::pending().await } else { tokio::signal::ctrl_c().await }
    };
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            outcome = ctrl_c => outcome,
        }
    }
    #[cfg(not(unix))]
    ctrl_c.await
}
