//! A retry avoids the failed connection, and a graceful close costs no attempt.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use keel_examples::pay::Order;
use keel_tests::loopback::{Version, hyper_client, listen, serve};
use keel_tests::messages::{RequestExt, endless_body, request, response, scripted_backend};
use keel_tests::{Backend, call, ms};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio::time::sleep;
use tonic::transport::Endpoint;
use tower::ServiceExt;
use tower_keel::{BudgetSettings, CallOptions, Deadline, Error, RetrySettings};

use crate::{PaymentsClient, grpc_keel, http_keel, order, payments, serve_app, serve_till, till};

/// A TCP proxy that can stop forwarding on its connections without closing them.
struct TcpProxy {
    origin: String,
    connections: Arc<AtomicUsize>,
    blackhole: Arc<Notify>,
}

impl TcpProxy {
    async fn to(server: &str) -> Self {
        let server: SocketAddr = server.trim_start_matches("http://").parse().unwrap();
        let (connections, blackhole) = (Arc::<AtomicUsize>::default(), Arc::<Notify>::default());
        let (count, blackholed) = (connections.clone(), blackhole.clone());
        let origin = listen(move |mut client| {
            count.fetch_add(1, SeqCst);
            let blackholed = blackholed.clone().notified_owned();
            async move {
                let mut server = TcpStream::connect(server).await.unwrap();
                server.set_nodelay(true).unwrap();
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                    () = blackholed => std::future::pending().await,
                }
            }
        });
        Self { origin: origin.await, connections, blackhole }
    }

    async fn blackhole_connections(&self) {
        self.blackhole.notify_waiters();
        sleep(ms(20)).await;
    }

    fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }
}

#[tokio::test]
async fn hyper_retry_replaces_unresponsive_connection() {
    for (method, expect_success) in [("GET", true), ("POST", false)] {
        let relay = TcpProxy::to(&serve(&scripted_backend(["200"]).0).await).await;
        let keel = http_keel().attempt_timeout(ms(500)).build().unwrap();
        let client = keel.layer(hyper_client(Version::Http2));
        call(&client, request(method, &relay.origin)).await.unwrap();
        relay.blackhole_connections().await;

        assert_eq!(call(&client, request(method, &relay.origin)).await.is_ok(), expect_success);
        call(&client, request(method, &relay.origin)).await.unwrap();
        assert_eq!(relay.connections(), 2);
    }
}

#[tokio::test]
async fn hyper_hedge_replaces_unresponsive_connection() {
    let relay = TcpProxy::to(&serve(&scripted_backend(["200"]).0).await).await;
    let client =
        http_keel().deadline(ms(6000)).build().unwrap().layer(hyper_client(Version::Http2));
    call(&client, request("POST", &relay.origin)).await.unwrap();
    relay.blackhole_connections().await;
    call(&client, request("GET", &relay.origin)).await.unwrap();
    assert_eq!(relay.connections(), 2);
}

#[tokio::test]
async fn slow_server_or_short_deadline_keeps_connection() {
    let backend = Backend::new(async |_, request: Request<Body>| {
        if request.uri().path() == "/slow" {
            std::future::pending::<()>().await;
        }
        Ok(response("200"))
    });
    let relay = TcpProxy::to(&serve(&backend).await).await;
    let client =
        http_keel().attempt_timeout(ms(800)).build().unwrap().layer(hyper_client(Version::Http2));
    let send = |path: &str| call(&client, request("POST", &format!("{}{path}", relay.origin)));

    let short_deadline = async {
        for _ in 0..50 {
            Deadline::after(ms(20)).scope(send("/slow")).await.unwrap_err();
        }
    };
    let still_responding = async {
        for _ in 0..50 {
            send("/").await.unwrap();
            sleep(ms(20)).await;
        }
    };
    tokio::join!(join_all((0..10).map(|_| send("/slow"))), short_deadline, still_responding);
    assert_eq!(relay.connections(), 1);
}

#[tokio::test]
async fn unresponsive_connection_replaced_after_short_attempts() {
    let relay = TcpProxy::to(&serve(&scripted_backend(["200"]).0).await).await;
    let keel = http_keel().attempt_timeout(ms(800)).build().unwrap();
    let client = keel.layer(hyper_client(Version::Http2));
    call(&client, request("POST", &relay.origin)).await.unwrap();
    relay.blackhole_connections().await;
    for _ in 0..10 {
        let _ = Deadline::after(ms(100)).scope(call(&client, request("POST", &relay.origin))).await;
    }
    assert_eq!(relay.connections(), 2);
}

#[tokio::test]
async fn misdirected_request_retried_on_new_connection() {
    let relay = TcpProxy::to(&serve(&scripted_backend(["421", "200"]).0).await).await;
    let client = http_keel().build().unwrap().layer(hyper_client(Version::Http2));
    assert_eq!(client.oneshot(request("GET", &relay.origin)).await.unwrap().status(), 200);
    assert_eq!(relay.connections(), 2);
}

#[tokio::test]
async fn reqwest_pings_close_unresponsive_connection() {
    let relay = TcpProxy::to(&serve(&scripted_backend(["200"]).0).await).await;
    let builder = reqwest::Client::builder().no_proxy().http2_prior_knowledge();
    let keel = http_keel().attempt_timeout(ms(3000)).build().unwrap();
    let client = keel.reqwest(builder, Default::default()).unwrap();
    client.get(&relay.origin).send().await.unwrap();
    relay.blackhole_connections().await;
    client.get(&relay.origin).send().await.unwrap();
    assert_eq!(relay.connections(), 2);
}

#[tokio::test]
async fn tonic_pings_close_unresponsive_connection() {
    let relay = TcpProxy::to(&serve_till!()).await;
    let endpoint = Endpoint::try_from(relay.origin.clone()).unwrap();
    let channel =
        endpoint.http2_keep_alive_interval(ms(500)).keep_alive_timeout(ms(500)).connect_lazy();
    let keel = grpc_keel().idempotent(["/pay.Payments/Get"]).build().unwrap();
    let mut payments = PaymentsClient::new(keel.layer(channel));
    payments.get(order(1)).await.unwrap();
    relay.blackhole_connections().await;
    payments.get(order(1)).await.unwrap();
    assert_eq!(relay.connections(), 2);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn reqwest_tries_next_address() {
    // Linux drops a SYN when the listener's queue is full.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let unresponsive = socket.listen(0).unwrap();
    let _backlog_filler = TcpStream::connect(unresponsive.local_addr().unwrap()).await.unwrap();
    let live =
        serve(&scripted_backend(["200"]).0).await.trim_start_matches("http://").parse().unwrap();

    let addresses = [unresponsive.local_addr().unwrap(), live];
    let builder = reqwest::Client::builder().no_proxy().resolve_to_addrs("shop.test", &addresses);
    let client = http_keel().build().unwrap().reqwest(builder, Default::default()).unwrap();
    assert_eq!(client.post("http://shop.test/").send().await.unwrap().status(), 200);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn grpc_max_connection_age() {
    let incoming = tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let origin = format!("http://{}", incoming.local_addr().unwrap());
    let server =
        tonic::transport::Server::builder().max_connection_age(ms(100)).add_service(till());
    tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));
    let client = payments(grpc_keel().idempotent(["/pay.Payments/Get"]), &origin);

    let caller = |_| {
        let mut client = client.clone();
        tokio::spawn(async move {
            let mut lost_writes = Vec::new();
            for _ in 0..50 {
                client.get(Order::default()).await.unwrap();
                lost_writes.extend(client.charge(Order::default()).await.err());
            }
            lost_writes
        })
    };
    let lost: Vec<_> =
        join_all((0..64).map(caller)).await.into_iter().flat_map(Result::unwrap).collect();
    // If the server closes with unread requests, the GOAWAY that proves them unsent is lost.
    let (interrupted, lost): (Vec<_>, Vec<_>) =
        lost.into_iter().partition(|lost| lost.message().contains("broken pipe"));
    assert!(interrupted.len() <= 160, "{} of 3,200 writes were cut off", interrupted.len());
    // A stream that hyper opens as the GOAWAY arrives may have run: at most one per connection.
    assert!(lost.len() <= 10, "{} of 3,200 writes were lost: {lost:?}", lost.len());
}

#[tokio::test]
async fn graceful_close_retry_costs_no_attempt_or_budget() {
    let (origin, request_counter) =
        keel_tests::loopback::serve_goaway(0, h2::Reason::NO_ERROR).await;
    let keel = http_keel().retry(RetrySettings::default().attempts(1));
    let keel = keel.budget(BudgetSettings::default().reserve(0)).build().unwrap();
    keel.layer(hyper_client(Version::Http2)).oneshot(request("GET", &origin)).await.unwrap_err();
    assert_eq!((request_counter.count(), keel.handle().breaker().counts().failed), (3, 0));
}

#[tokio::test]
async fn grpc_cancel_at_short_deadline_not_a_failure() {
    let backend = Backend::<_, Response<Body>>::new(async |_, _| {
        sleep(ms(340)).await;
        Err(h2::Error::from(h2::Reason::CANCEL).into())
    });
    let keel = grpc_keel().build().unwrap();
    let short_deadline =
        request("POST", &serve(&backend).await).with_header("grpc-timeout", "400m");
    let status =
        keel.layer(hyper_client(Version::Http2)).oneshot(short_deadline).await.unwrap_err();
    assert_eq!(
        (status.code(), keel.handle().breaker().counts().failed),
        (tonic::Code::DeadlineExceeded, 0)
    );
}

#[tokio::test]
async fn body_timeout_is_reqwest_timeout() {
    let origin = serve_app(Router::new().fallback(async || endless_body(60_000))).await;
    let builder = reqwest::Client::builder().no_proxy();
    let client = http_keel().build().unwrap().reqwest(builder, Default::default()).unwrap();
    let request = client.get(origin).options(CallOptions::new().idle_timeout(ms(50)));
    let error = request.send().await.unwrap().bytes().await.unwrap_err();
    assert!(error.is_timeout() && Error::from(error).is_timeout());
}
