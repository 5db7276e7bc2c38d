//! Serves `/metrics`. One thread talks to all clients and waits for none, and another makes the texts.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::{runtime, time};

use crate::failure::Failure;
use crate::output::say;

/// Past this the oldest is closed, so that silent clients can neither shut others out nor use up the
/// descriptors that a snapshot needs.
const MOST_CONNECTIONS: usize = 128;
/// The rest after each text, however many clients ask. Each makes every managed process count its blocks.
const REST: Duration = Duration::from_millis(250);
/// NVML and /proc have no deadline of their own. By default Prometheus gives up after 10 s.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(8);

/// Where one scrape's text is to go.
type Scrape = oneshot::Sender<String>;

/// Returns only if it cannot start.
pub fn serve(address: SocketAddr, text: impl FnMut() -> String) -> Result<(), Failure> {
    let refusal = |error| Failure::system(format!("cannot listen on {address}: {error}"));
    let runtime = runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(refusal)?;
    let listener = (runtime.block_on(TcpListener::bind(address))).map_err(refusal)?;
    let address = listener.local_addr().map_err(refusal)?;
    say(format_args!("serving http://{address}/metrics"));

    let (scrapes, waiting) = mpsc::sync_channel(MOST_CONNECTIONS);
    let server = thread::Builder::new().spawn(move || runtime.block_on(accept(listener, scrapes)));
    server.map_err(refusal)?;
    answer(&waiting, text);
    Err(Failure::system("the server has stopped"))
}

/// Scrapes that wait together share a text, which is begun only after they have all come.
fn answer(waiting: &Receiver<Scrape>, mut text: impl FnMut() -> String) {
    for first in waiting {
        let scrapes: Vec<_> = [first].into_iter().chain(waiting.try_iter()).collect();
        let text = text();
        for scrape in scrapes {
            let _ = scrape.send(text.clone());
        }
        thread::sleep(REST);
    }
}

async fn accept(listener: TcpListener, scrapes: SyncSender<Scrape>) {
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The client has gone, or the system is short of something for now.
            time::sleep(REST).await;
            continue;
        };
        connections.retain(|it| !it.is_finished());
        if connections.len() >= MOST_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            // Its descriptor is closed only once its task has had a turn.
            let _ = oldest.await;
        }
        let scrapes = scrapes.clone();
        let service = service_fn(move |request| respond(request, scrapes.clone()));
        // With one request for each connection, the oldest is never a scraper's that is in good use.
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(connection));
    }
}

async fn respond(
    request: Request<Incoming>,
    scrapes: SyncSender<Scrape>,
) -> Result<Response<String>, Infallible> {
    let (status, text) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => match scrape(&scrapes).await {
            Some(text) => (StatusCode::OK, text),
            None => (
                StatusCode::SERVICE_UNAVAILABLE,
                "The driver or /proc does not answer.\n".into(),
            ),
        },
        (_, "/metrics") => (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".into()),
        _ => (StatusCode::NOT_FOUND, "See /metrics.\n".into()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    let plain_text = HeaderValue::from_static(prometheus_text::CONTENT_TYPE);
    let methods = HeaderValue::from_static("GET, HEAD");
    (response.headers_mut()).extend([(CONTENT_TYPE, plain_text), (ALLOW, methods)]);
    Ok(response)
}

async fn scrape(scrapes: &SyncSender<Scrape>) -> Option<String> {
    let (scrape, text) = oneshot::channel();
    scrapes.try_send(scrape).ok()?;
    time::timeout(SCRAPE_TIMEOUT, text).await.ok()?.ok()
}
