//! Starts the server, and shuts it down without losing a request.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::app::{App, PREPARATION_THREADS, Phase};
use crate::models::{Models, Threads, lock};
use crate::routes::router;
use crate::{Offer, Settings, connection};

/// Enough for tens of thousands of chunks a second. More would only take cores from the model.
const NETWORK_THREADS: usize = 2;

/// The most threads for grammar masks, in addition to those that prepare requests.
const MASK_THREADS: usize = 8;

/// How long the shutdown waits for clients to finish sending or reading, once nothing is running.
const LINGER: Duration = Duration::from_secs(5);

/// How long clients get to read the errors of the completions that missed the deadline.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Serves until `signal` returns, then drains: `/health` fails, the listener closes after
/// [`Settings::drain_delay`], and the requests that were accepted get
/// [`Settings::drain_timeout`] to finish. A second signal ends it at once, with an error.
pub fn serve(
    listener: TcpListener,
    offers: Vec<Offer>,
    settings: Settings,
    signal: impl AsyncFnMut() -> io::Result<()>,
) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // Without a limit, tokio starts a thread for every mask, and the allocator keeps memory for
    // each.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    runtime.max_blocking_threads(PREPARATION_THREADS + cores.min(MASK_THREADS));
    let runtime = runtime.worker_threads(NETWORK_THREADS).enable_all().build()?;
    let outcome = runtime.block_on(run(listener, offers, settings, signal));
    runtime.shutdown_background();
    // Each engine must drop its device before the process unloads the driver.
    let threads = std::mem::take(&mut *lock(&*outcome?));
    let ended = threads.into_values().try_for_each(|thread| thread.join());
    ended.map_err(|_| io::Error::other("the engine panicked"))
}

async fn run(
    listener: TcpListener,
    offers: Vec<Offer>,
    settings: Settings,
    mut signal: impl AsyncFnMut() -> io::Result<()>,
) -> io::Result<Threads> {
    let running = offers.iter().flat_map(|it| &it.resident).map(|it| it.model.parallel()).max();
    let (models, loopback) = (Models::start(offers)?, listener.local_addr()?.ip().is_loopback());
    let threads = models.threads.clone();
    let app = Arc::new(App::new(settings, models, running.unwrap_or(1), loopback));

    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let stopping = async {
        signal().await?;
        tokio::select! {
            () = drain(&app) => Ok(()),
            _ = signal() => Err(io::Error::other("stopped before every request was finished")),
        }
    };
    tokio::select! {
        () = connection::accept(listener, router(app.clone()), &app) => Ok(threads),
        outcome = stopping => outcome.map(|()| threads),
    }
}

/// The server ends by itself once all connections have. This returns when it should wait no longer.
async fn drain(app: &App) {
    let Settings { drain_delay, drain_timeout, .. } = app.settings;
    tracing::info!("finishing the requests in hand; a second signal stops at once");
    app.phase.send_replace(Phase::Draining);
    sleep(drain_delay).await;
    app.phase.send_replace(Phase::Closed);
    let only_stragglers_are_left = async {
        loop {
            let was_idle = app.places_taken() == 0;
            sleep(LINGER).await;
            if was_idle && app.places_taken() == 0 {
                return;
            }
        }
    };
    if timeout(drain_timeout, only_stragglers_are_left).await.is_err() {
        let completions = app.places_taken();
        tracing::warn!(completions, "the time for draining is up; see --drain-timeout");
        app.phase.send_replace(Phase::Overdue);
        sleep(LAST_WORDS).await;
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
