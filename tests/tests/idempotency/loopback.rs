//! Real sockets: HTTP/1.1 callers that disconnect, a plain hyper server, and unary gRPC.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Status};
use tonic_prost::ProstCodec;
use tower::{Service, service_fn};
use tower_keel::idempotency::RequestKey;

use crate::support::*;

async fn serve(app: &App) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app.router.clone()).into_future());
    address
}

async fn send_post(address: SocketAddr, rest: &str) -> TcpStream {
    let head = "POST /charges HTTP/1.1\r\nhost: shop\r\ncaller: ann\r\nidempotency-key: k\r\nconnection: close";
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(format!("{head}\r\n{rest}").as_bytes()).await.unwrap();
    socket
}

async fn read_response(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).await.unwrap();
    text
}

const ORDER: &str = "content-length: 3\r\n\r\n120";

#[tokio::test]
async fn closed_socket_runs_once() {
    let started = Arc::new(Notify::new());
    let gate = Arc::new(Semaphore::new(0));
    let layer = build_layer();
    let handle = layer.handle();
    let signals = (started.clone(), gate.clone());
    let app = App::new(layer, move |_, _| {
        let (started, gate) = signals.clone();
        async move {
            started.notify_one();
            gate.acquire().await.unwrap_err();
            "charged"
        }
    });
    let address = serve(&app).await;
    let mut socket = send_post(address, ORDER).await;
    started.notified().await;
    socket.shutdown().await.unwrap();
    assert_eq!(read_response(socket).await, "", "the server has detected the disconnect");

    assert!(read_response(send_post(address, ORDER).await).await.starts_with("HTTP/1.1 409"));
    gate.close();
    handle.drained().await;
    let replay = read_response(send_post(address, ORDER).await).await;
    assert!(replay.contains("content-length: 7\r\n") && replay.ends_with("charged"), "{replay}");
    assert_eq!(app.run_count(), 1);
}

#[tokio::test]
async fn oversized_upload_rejected_before_100_continue() {
    let address = serve(&App::without_latency(build_layer())).await;
    let socket =
        send_post(address, "content-length: 2097153\r\nexpect: 100-continue\r\n\r\n").await;
    assert!(read_response(socket).await.starts_with("HTTP/1.1 413"));
}

/// A unary service of strings, as tonic's generator would write it.
#[derive(Clone, Default)]
struct Payments {
    run_count: Arc<AtomicUsize>,
    started: Arc<Notify>,
    resume: Arc<Notify>,
}

impl Payments {
    async fn charge(
        self,
        request: tonic::Request<String>,
    ) -> Result<tonic::Response<String>, Status> {
        let run = self.run_count.fetch_add(1, SeqCst) + 1;
        match request.get_ref().as_str() {
            "fail" => return Err(Status::unavailable("the bank is unavailable")),
            "wait" => {
                self.started.notify_one();
                self.resume.notified().await;
            }
            _ => {}
        }
        let key = request.extensions().get::<RequestKey>().unwrap().as_str();
        Ok(tonic::Response::new(format!("run {run} for {key}")))
    }

    async fn serve(&self) -> Channel {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let url = format!("http://{}", incoming.local_addr().unwrap());
        let server = Server::builder().layer(build_layer()).add_service(self.clone());
        tokio::spawn(server.serve_with_incoming(incoming));
        Channel::from_shared(url).unwrap().connect().await.unwrap()
    }
}

impl tonic::server::NamedService for Payments {
    const NAME: &str = "pay.Payments";
}

impl Service<http::Request<tonic::body::Body>> for Payments {
    type Response = http::Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        let payments = self.clone();
        let method = service_fn(move |request| payments.clone().charge(request));
        Box::pin(async {
            Ok(tonic::server::Grpc::new(ProstCodec::default()).unary(method, request).await)
        })
    }
}

async fn call(
    channel: Channel,
    key: &str,
    message: &str,
) -> Result<tonic::Response<String>, Status> {
    let mut request = tonic::Request::new(message.to_owned());
    request.metadata_mut().insert("caller", "ann".parse().unwrap());
    request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    client.unary(request, "/pay.Payments/Charge".parse().unwrap(), ProstCodec::default()).await
}

#[tokio::test]
async fn unary_grpc_runs_once() {
    let payments = Payments::default();
    let channel = payments.serve().await;
    let first = tokio::spawn(call(channel.clone(), "k", "wait"));
    payments.started.notified().await;
    let running = call(channel.clone(), "k", "wait").await.unwrap_err();
    assert_eq!(running.code(), Code::Aborted);
    assert_eq!(running.metadata().get("should-retry").unwrap(), "true");

    payments.resume.notify_one();
    assert_eq!(first.await.unwrap().unwrap().get_ref(), "run 1 for k");
    let repeat = call(channel.clone(), "k", "wait").await.unwrap();
    assert_eq!(repeat.get_ref(), "run 1 for k");
    assert_eq!(repeat.metadata().get("idempotent-replayed").unwrap(), "true");
    for (key, message) in [("k", "other"), ("\"open", "wait")] {
        assert_eq!(
            call(channel.clone(), key, message).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
}

#[tokio::test]
async fn grpc_error_replayed_as_permanent() {
    let payments = Payments::default();
    let channel = payments.serve().await;
    call(channel.clone(), "k", "fail").await.unwrap_err();
    let repeat = call(channel, "k", "fail").await.unwrap_err();
    assert_eq!((repeat.code(), repeat.message()), (Code::Unavailable, "the bank is unavailable"));
    assert_eq!(repeat.metadata().get("grpc-retry-pushback-ms").unwrap(), "-1");
    assert_eq!(payments.run_count.load(SeqCst), 1);
}
