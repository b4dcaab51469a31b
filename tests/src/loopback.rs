//! Real servers and clients on loopback sockets.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tower::ServiceExt;

use crate::messages::HttpBackend;

/// A client's HTTP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Version {
    Http1,
    Http2,
}

/// All HTTP versions under test.
pub const VERSIONS: [Version; 2] = [Version::Http1, Version::Http2];

/// A plain hyper-util client.
pub fn hyper_client<B>(version: Version) -> Client<HttpConnector, B>
where
    B: http_body::Body<Data: Send> + Send,
{
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).http2_only(version == Version::Http2).build(connector)
}

/// Spawns `connection` for each socket that a new listener accepts, and returns its origin.
pub async fn listen<F>(connection: impl Fn(TcpStream) -> F + Send + 'static) -> String
where
    F: Future<Output: Send> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            tokio::spawn(connection(socket));
        }
    });
    origin
}

/// Serves both versions. An error closes the connection, or resets the HTTP/2 stream.
pub async fn serve(backend: &HttpBackend) -> String {
    let backend = backend.clone();
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        backend.clone().oneshot(request.map(Body::new))
    });
    listen(move |socket| {
        let builder = auto::Builder::new(TokioExecutor::new());
        builder.serve_connection(TokioIo::new(socket), service.clone()).into_owned()
    })
    .await
}

/// Returns an origin that refuses connections until the socket is dropped.
pub fn bind_refusing_socket() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (format!("http://{}", socket.local_addr().unwrap()), socket)
}

/// Counts the requests that a raw server has received.
#[derive(Clone, Debug, Default)]
pub struct RequestCounter(Arc<AtomicUsize>);

impl RequestCounter {
    /// The number of requests received.
    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Serves HTTP/2: resets the first `reset_count` streams with `reason`, then responds with 200.
pub async fn serve_stream_resets(
    reset_count: usize,
    reason: h2::Reason,
) -> (String, RequestCounter) {
    let request_counter = RequestCounter::default();
    let counter = request_counter.0.clone();
    let connection = move |socket| {
        let counter = counter.clone();
        async move {
            let mut connection = h2::server::handshake(socket).await?;
            while let Some((_, mut respond)) = connection.accept().await.transpose()? {
                if counter.fetch_add(1, SeqCst) < reset_count {
                    respond.send_reset(reason);
                } else {
                    let _: h2::SendStream<Bytes> =
                        respond.send_response(Response::new(()), true)?;
                }
            }
            Ok::<_, h2::Error>(())
        }
    };
    (listen(connection).await, request_counter)
}

/// Serves HTTP/2: responds to each connection's first request with a GOAWAY, then closes.
/// The frames are encoded manually, since h2 never sends a `last_stream` below a received stream ID.
pub async fn serve_goaway(last_stream: u32, reason: h2::Reason) -> (String, RequestCounter) {
    const PREFACE_LENGTH: usize = 24;
    const EMPTY_SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    const GOAWAY_HEAD: [u8; 9] = [0, 0, 8, 7, 0, 0, 0, 0, 0];
    const HEADERS: u8 = 1;

    let request_counter = RequestCounter::default();
    let counter = request_counter.0.clone();
    let connection = move |mut socket: TcpStream| {
        let counter = counter.clone();
        async move {
            socket.read_exact(&mut [0; PREFACE_LENGTH]).await?;
            socket.write_all(&EMPTY_SETTINGS).await?;
            let mut head = [0; 9];
            while head[3] != HEADERS {
                socket.read_exact(&mut head).await?;
                let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
                socket.read_exact(&mut vec![0; length as usize]).await?;
            }
            counter.fetch_add(1, SeqCst);
            let payload = [last_stream.to_be_bytes(), u32::from(reason).to_be_bytes()].concat();
            socket.write_all(&[&GOAWAY_HEAD[..], &payload].concat()).await?;
            socket.shutdown().await?;
            // Closing with bytes unread would send a reset, which could overtake the GOAWAY.
            socket.read_to_end(&mut Vec::new()).await
        }
    };
    (listen(connection).await, request_counter)
}
