//! Accepts connections, and ends those that only take up room: the silent, the ones that do not
//! read, and at the limit the one that has been idle longest.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio_io_timeout::TimeoutWriter;

use crate::app::{App, Phase};

/// The pause after `accept` has failed for want of file descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// What a request knows of its connection.
pub struct Connection {
    pub peer: IpAddr,
    activity: Mutex<Activity>,
}

struct Activity {
    /// How many [`Busy`] guards there are.
    choices: usize,
    /// When a request last arrived, or a choice last ended.
    at: Instant,
}

/// Keeps a connection from being closed to make room.
pub struct Busy(Arc<Connection>);

impl Connection {
    pub fn busy(self: &Arc<Self>) -> Busy {
        self.touch().choices += 1;
        Busy(self.clone())
    }

    fn touch(&self) -> MutexGuard<'_, Activity> {
        let mut activity = self.activity.lock().unwrap_or_else(PoisonError::into_inner);
        activity.at = Instant::now();
        activity
    }

    fn idle_since(&self) -> Option<Instant> {
        let activity = self.activity.lock().unwrap_or_else(PoisonError::into_inner);
        (activity.choices == 0).then_some(activity.at)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.touch().choices -= 1;
    }
}

type Open = HashMap<Id, (Arc<Connection>, AbortHandle)>;

/// Accepts connections until [`Phase::Closed`], and returns once the last has ended.
pub async fn accept(listener: TcpListener, router: Router, app: &Arc<App>) {
    let (mut tasks, mut open) = (JoinSet::new(), Open::new());
    let mut closed = pin!(app.reached(Phase::Closed));
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut closed => break,
            Some(ended) = tasks.join_next_with_id() => {
                open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, peer)) => {
                if open.len() >= app.settings.connections {
                    close_longest_idle(&mut open);
                }
                let activity = Mutex::new(Activity { choices: 0, at: Instant::now() });
                let connection = Arc::new(Connection { peer: peer.ip(), activity });
                let task =
                    tasks.spawn(serve(stream, connection.clone(), router.clone(), app.clone()));
                open.insert(task.id(), (connection, task));
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                close_longest_idle(&mut open);
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    while tasks.join_next().await.is_some() {}
}

/// Turning the newcomer away instead would let one client's open sockets lock all others out.
fn close_longest_idle(open: &mut Open) {
    let idle =
        open.iter().filter_map(|(&id, (connection, _))| Some((connection.idle_since()?, id)));
    let longest = idle.min_by_key(|&(since, _)| since);
    if let Some((connection, task)) = longest.and_then(|(_, id)| open.remove(&id)) {
        tracing::debug!(peer = %connection.peer, "closed an idle connection to make room");
        task.abort();
    }
}

async fn serve(stream: TcpStream, connection: Arc<Connection>, router: Router, app: Arc<App>) {
    // Nagle's algorithm is turned off, so that each token is sent at once.
    _ = stream.set_nodelay(true);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(app.settings.client_timeout));
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request| {
        drop(connection.touch());
        request.extensions_mut().insert(connection.clone());
        router.call(request)
    });
    // The time-out for a request's head also runs while a connection is idle between requests.
    let serving = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(app.settings.client_timeout)
        .serve_connection(TokioIo::new(Box::pin(stream)), service);
    let mut serving = pin!(serving);
    tokio::select! {
        _ = &mut serving => return,
        () = app.reached(Phase::Closed) => serving.as_mut().graceful_shutdown(),
    }
    _ = serving.await;
}
