//! Thousands of unkeyed writes against servers that inject seeded random faults.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use keel_tests::loopback::{VERSIONS, Version, bind_refusing_socket, hyper_client, listen};
use keel_tests::messages::{RequestExt, request};
use keel_tests::ms;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::net::TcpSocket;
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_keel::preset::{ClientBuilder, HttpPreset};
use tower_keel::{BreakerSettings, BudgetSettings, BulkheadSettings, Error};

use crate::{grpc_keel, http_keel, order, payments, till};

const SEED: u64 = 10;
const CALLER_COUNT: u32 = 32;
const WRITES_PER_CALLER: u32 = 40;
const MAX_WRITES_PER_CALLER: u32 = 100 * WRITES_PER_CALLER;
const ATTEMPT_LIMIT: Duration = ms(150);

/// A server that counts a write as executed when it receives the request head.
struct FaultyServer {
    origin: String,
    runs: Arc<Mutex<HashMap<u32, u32>>>,
    _closed_port: TcpSocket,
}

impl FaultyServer {
    async fn start() -> Self {
        let (closed, _closed_port) = bind_refusing_socket();
        let runs = Arc::<Mutex<HashMap<u32, u32>>>::default();
        let rng = Arc::new(Mutex::new(StdRng::seed_from_u64(SEED)));
        let random_value = move |sides: u64| rng.lock().unwrap().random_range(0..sides);

        let (counted, request_random_value) = (runs.clone(), random_value.clone());
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let (failure_mode, closed) = (request_random_value(40), closed.clone());
            let refused = failure_mode < 4 && request.version() == http::Version::HTTP_2;
            if !refused {
                let write = request.headers()["write"].to_str().unwrap().parse().unwrap();
                *counted.lock().unwrap().entry(write).or_default() += 1;
            }
            async move {
                let build_response = |status: u16| {
                    Response::builder()
                        .status(status)
                        .header("location", closed)
                        .body(Body::empty())
                };
                Ok::<_, BoxError>(match failure_mode {
                    _ if refused => return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into()),
                    4 => return Err("reset after the work".into()),
                    5 => build_response(303)?,
                    6 => build_response(307)?,
                    7 => build_response(503)?,
                    8 => std::future::pending().await,
                    _ if request.uri().path() == "/" => build_response(200)?,
                    _ => till().oneshot(request).await?.map(Body::new),
                })
            }
        });
        let origin = listen(move |socket| {
            let (lifetime, is_timed_out) =
                (Duration::from_micros(random_value(15_000)), random_value(4) == 0);
            let builder = auto::Builder::new(TokioExecutor::new());
            let connection = builder.serve_connection(TokioIo::new(socket), service.clone());
            let mut connection = Box::pin(connection.into_owned());
            let mut lifetime = Box::pin(sleep(lifetime).fuse());
            poll_fn(move |cx| {
                match lifetime.as_mut().poll(cx) {
                    Poll::Ready(()) if is_timed_out => return Poll::Ready(()),
                    Poll::Ready(()) => connection.as_mut().graceful_shutdown(),
                    Poll::Pending => {}
                }
                connection.as_mut().poll(cx).map(drop)
            })
        });
        Self { origin: origin.await, runs, _closed_port }
    }

    /// Sends each write through `send`, and compares its result with its execution count.
    async fn check<F>(self, send: impl Fn(&str, u32) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<(), Error>> + Send,
    {
        let send = Arc::new(send);
        let callers = (0..CALLER_COUNT).map(|caller| {
            let (send, origin) = (send.clone(), self.origin.clone());
            tokio::spawn(async move {
                let mut reported = Vec::new();
                let mut success_count = 0;
                // A busy machine times out more writes, and so needs more of them.
                for index in 0..MAX_WRITES_PER_CALLER {
                    let write = index * CALLER_COUNT + caller;
                    let result = send(&origin, write).await;
                    success_count += u32::from(result.is_ok());
                    reported.push((write, result));
                    if index >= WRITES_PER_CALLER && success_count > WRITES_PER_CALLER / 10 {
                        return reported;
                    }
                }
                panic!("{success_count} of {MAX_WRITES_PER_CALLER} writes received a response")
            })
        });
        let reported: Vec<_> =
            join_all(callers).await.into_iter().flat_map(Result::unwrap).collect();
        // Request heads that are still in transit must be counted too.
        sleep(ms(100)).await;

        let runs = self.runs.lock().unwrap();
        for (write, result) in &reported {
            let unsent = result.as_ref().is_err_and(|error| !error.may_have_run());
            let execution_count = runs.get(write).copied().unwrap_or(0);
            assert!(
                execution_count <= u32::from(!unsent),
                "write {write} ran {execution_count} times: {result:?}"
            );
        }
        assert!(reported.iter().any(|(_, result)| result.is_err()), "no fault affected a write");
    }
}

/// Permits every retry that the rules allow, so that no other limit masks an unsafe retry.
fn permissive_settings<P>(keel: ClientBuilder<P>) -> ClientBuilder<P> {
    keel.attempt_timeout(ATTEMPT_LIMIT)
        .budget(BudgetSettings::default().enabled(false))
        .breaker(BreakerSettings::default().failure_rate(1.0).minimum_calls(100))
        .bulkhead(BulkheadSettings::default().adaptive(false))
}

fn keel() -> HttpPreset {
    permissive_settings(http_keel()).build().unwrap()
}

fn post<B>(origin: &str, write: u32, body: impl FnOnce(&'static str) -> B) -> Request<B> {
    let content = if write.is_multiple_of(2) { "" } else { "order" };
    request("POST", origin).with_header("write", &write.to_string()).map(|_| body(content))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn hyper_at_most_once() {
    for version in VERSIONS {
        let client = (FollowRedirectLayer::new(), keel()).layer(hyper_client(version));
        let send = move |origin: &str, write| {
            let call = client.clone().oneshot(post(origin, write, Body::from));
            async { call.await?.collect().await.map(drop) }
        };
        FaultyServer::start().await.check(send).await;
    }
    let client = keel().layer(hyper_client::<Full<Bytes>>(Version::Http2));
    let send = move |origin: &str, write| {
        let call = client.request(post(origin, write, Full::from));
        async { call.await.map(drop) }
    };
    FaultyServer::start().await.check(send).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn reqwest_at_most_once() {
    let builder = || reqwest::Client::builder().no_proxy();
    for builder in [builder(), builder().http2_prior_knowledge()] {
        let client = keel().reqwest(builder, Default::default()).unwrap();
        let send = move |origin: &str, write| {
            let (client, request) = (client.clone(), post(origin, write, reqwest::Body::from));
            async move { client.execute(request.try_into().unwrap()).await.map(drop) }
        };
        FaultyServer::start().await.check(send).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn tonic_at_most_once() {
    let faulty_server = FaultyServer::start().await;
    let client = payments(permissive_settings(grpc_keel()), &faulty_server.origin);
    let send = move |_: &str, write: u32| {
        let (mut client, mut request) = (client.clone(), tonic::Request::new(order(1)));
        request.metadata_mut().insert("write", write.into());
        async move { Ok(client.charge(request).await.map(drop)?) }
    };
    faulty_server.check(send).await;
}
