//! Three real servers, restarted one after another.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use futures_util::future::join_all;
use http::Method;
use keel_tests::loopback::{Version, bind_refusing_socket, hyper_client};
use keel_tests::messages::{RequestExt, request};
use keel_tests::{Events, call, ms};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tower_keel::telemetry::{Event, Source};
use tower_keel::{
    BreakerSettings, CallOptions, Error, ErrorKind, IdempotencyLayer, Keel, MemoryStore, Scope,
};

use crate::{PaymentsClient, grpc_keel, http_keel, order, serve_till};

/// The handler's execution count for each call.
type ExecutionCounts = Arc<Mutex<HashMap<String, u32>>>;

const CALLER_COUNT: usize = 9;
/// Each phase of a restart lasts until every caller has completed this many calls. A phase measured
/// in time would let one slow call meet several restarts on a busy machine.
const CALLS_PER_PHASE: usize = 30;
/// Longer than any scheduling delay.
const LONG_TIMEOUT: Duration = Duration::from_secs(20);

/// The number of calls that each caller has completed.
type CallCounts = [usize; CALLER_COUNT];

async fn wait_for_phase(call_counts: &mut watch::Receiver<CallCounts>) {
    let expected = call_counts.borrow().map(|count| count + CALLS_PER_PHASE);
    let is_complete = |counts: &CallCounts| {
        counts.iter().zip(&expected).all(|(count, expected)| count >= expected)
    };
    call_counts.wait_for(is_complete).await.unwrap();
}

/// Reserves a port while its replica is down.
fn reserve_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket
}

struct Replica {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
    stopped: JoinHandle<std::io::Result<()>>,
}

impl Replica {
    async fn start(address: SocketAddr, app: Router) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let (address, (stop, reported)) = (listener.local_addr().unwrap(), oneshot::channel());
        let server =
            axum::serve(listener, app).with_graceful_shutdown(async { _ = reported.await });
        Self { address, stop, stopped: tokio::spawn(server.into_future()) }
    }

    async fn restart(self, app: Router, call_counts: &mut watch::Receiver<CallCounts>) -> Self {
        drop(self.stop);
        self.stopped.await.unwrap().unwrap();
        wait_for_phase(call_counts).await;
        Self::start(self.address, app).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rolling_restart_safety() {
    let runs = ExecutionCounts::default();
    let counted = runs.clone();
    let handler = async move |sent: Request| {
        if sent.method() == Method::POST {
            *counted.lock().unwrap().entry(sent.uri().to_string()).or_default() += 1;
        }
        sleep(ms(2)).await;
    };
    let app = Router::new()
        .fallback(handler)
        .layer(IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant()));
    let ports = [(); 3].map(|()| reserve_port());
    let start_replica = |port: &TcpSocket| Replica::start(port.local_addr().unwrap(), app.clone());
    let mut replicas = join_all(ports.iter().map(start_replica)).await;
    let origins: Vec<_> =
        replicas.iter().map(|replica| format!("http://{}", replica.address)).collect();
    let keel = || {
        Keel::http()
            .endpoints(&origins)
            .shared_store()
            .connect_timeout(LONG_TIMEOUT)
            .build()
            .unwrap()
    };
    let hyper =
        [Version::Http1, Version::Http2].map(|version| keel().layer(hyper_client::<Body>(version)));
    let reqwest =
        keel().reqwest(reqwest::Client::builder().no_proxy(), Default::default()).unwrap();

    let (count_sender, mut call_counts) = watch::channel(CallCounts::default());
    let restarts = tokio::spawn(async move {
        for _ in 0..3 {
            wait_for_phase(&mut call_counts).await;
            let restarted = replicas.remove(0).restart(app.clone(), &mut call_counts).await;
            replicas.push(restarted);
        }
        replicas
    });
    let caller = async |caller: usize| {
        for round in (0..).take_while(|_| !restarts.is_finished()) {
            let (url, key) =
                (format!("http://shop/orders?{caller}-{round}"), format!("{caller}-{round}"));
            let (method, is_keyed) = [("GET", false), ("POST", true), ("POST", false)][round % 3];
            let options = if is_keyed { CallOptions::new().keyed() } else { CallOptions::new() };
            let header = if is_keyed { "idempotency-key" } else { "x-unkeyed" };
            let status = match hyper.get(caller % 3) {
                Some(hyper) => {
                    call(hyper, request(method, &url).with_header(header, &key).with(options))
                        .await
                        .map(|response| response.status())
                }
                None => {
                    let sent = reqwest.request(method.parse().unwrap(), url).header(header, key);
                    sent.options(options).send().await.map(|response| response.status())
                }
            };
            assert!(
                status.as_ref().is_ok_and(|s| s == &200) || method == "POST" && !is_keyed,
                "{status:?}"
            );
            count_sender.send_modify(|counts| counts[caller] += 1);
        }
    };
    join_all((0..CALLER_COUNT).map(caller)).await;
    restarts.await.unwrap();
    let runs = runs.lock().unwrap();
    assert!(runs.len() > 100 && runs.values().all(|&runs| runs == 1));
}

#[tokio::test]
async fn tonic_write_fails_over_on_connection_refused() {
    let (dead, _reserved) = bind_refusing_socket();
    let builder = grpc_keel().endpoints([dead.clone(), serve_till!(), serve_till!()]);
    // The replica's weight would depend on the time since its last ejection.
    let dead_replica_events = Events::default();
    let record_event = dead_replica_events.listener();
    let listener = move |source: &Source<'_>, event: &Event| {
        if source.key.is_some_and(|key| key.to_string() == dead) {
            record_event(source, event);
        }
    };
    let keel = builder.connect_timeout(LONG_TIMEOUT).listen(listener).build().unwrap();
    let mut client = PaymentsClient::new(keel.channel());
    for _ in 0..100 {
        client.charge(order(1)).await.unwrap();
    }
    assert!(dead_replica_events.count(|event| event == Event::EndpointPutOut) > 0);
}

#[tokio::test]
async fn all_replicas_down_rejects_as_unsent() {
    let dead = [(); 3].map(|()| bind_refusing_socket());
    let builder = http_keel().endpoints(dead.iter().map(|(origin, _)| origin));
    let breaker = BreakerSettings::default().failures_in_a_row(10).fixed_open_wait(LONG_TIMEOUT);
    let keel = builder.breaker(breaker).build().unwrap();
    let client = keel.layer(hyper_client(Version::Http1));
    let mut errors: Vec<Error> = Vec::new();
    for route in 0..6 {
        errors.push(call(&client, request("POST", &format!("/r{route}"))).await.unwrap_err());
    }
    assert!(errors.iter().all(|error| !error.may_have_run()));
    assert!(
        errors.iter().any(|error| error.kind() == ErrorKind::CircuitOpen && error.attempts() == 1)
    );
}

#[tokio::test]
#[should_panic = "needs `channel()`"]
async fn single_channel_rejects_multiple_endpoints() {
    grpc_keel()
        .endpoints(["http://127.0.0.1:1"])
        .build()
        .unwrap()
        .layer(crate::channel("http://127.0.0.1:1"));
}
