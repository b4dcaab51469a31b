//! The ping interval of the gRPC preset's own channel (gRFC A8).

use std::sync::mpsc;
use std::time::Duration;

use http::Request;
use http_body_util::BodyExt;
use keel_tests::call;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::advance;
use tower_keel::{Keel, RetrySettings};

const PREFACE_LENGTH: usize = 24;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
/// `:status: 200` in HPACK's static table.
const STATUS_200: u8 = 0x88;

/// The server side of an HTTP/2 connection, frame by frame, since h2 does not report pings.
struct Connection(TcpStream);

impl Connection {
    /// Returns when the first request has arrived.
    async fn accept(listener: &TcpListener) -> Self {
        let mut connection = Self(listener.accept().await.unwrap().0);
        connection.0.set_nodelay(true).unwrap();
        connection.0.read_exact(&mut [0; PREFACE_LENGTH]).await.unwrap();
        connection.write_frame(SETTINGS, 0, 0, &[]).await;
        while connection.read_frame().await.0 != HEADERS {}
        connection
    }

    async fn write_frame(&mut self, kind: u8, flags: u8, stream_id: u8, payload: &[u8]) {
        let header = [0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream_id];
        self.0.write_all(&[&header, payload].concat()).await.unwrap();
    }

    /// Returns the frame's type and flags.
    async fn read_frame(&mut self) -> (u8, u8) {
        let mut header = [0; 9];
        self.0.read_exact(&mut header).await.unwrap();
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        self.0.read_exact(&mut vec![0; length as usize]).await.unwrap();
        (header[3], header[4])
    }

    /// Advances the clock until the client pings, and returns the elapsed seconds.
    async fn wait_for_ping(&mut self) -> u64 {
        for elapsed_seconds in 1..100 {
            advance(Duration::from_secs(1)).await;
            // The acknowledgement shows that the client has run since the clock advanced.
            self.write_frame(PING, 0, 0, &[0; 8]).await;
            loop {
                match self.read_frame().await {
                    (PING, ACK) => break,
                    (PING, _) => return elapsed_seconds,
                    _ => {}
                }
            }
        }
        panic!("the client sent no ping in 100 s");
    }

    async fn send_too_many_pings(&mut self, last_stream_id: u32) {
        let reason = u32::from(h2::Reason::ENHANCE_YOUR_CALM).to_be_bytes();
        let payload = [&last_stream_id.to_be_bytes()[..], &reason, b"too_many_pings"].concat();
        self.write_frame(GOAWAY, 0, 0, &payload).await;
    }
}

/// How the server ends the first connection.
#[derive(Clone, Copy)]
enum Closure {
    TooManyPings { last_stream_id: u32, has_response_head: bool },
    BeforeAnyPing,
}

/// Returns the ping interval of the second connection, in seconds.
async fn measure_interval_after(closure: Closure) -> u64 {
    // A blocking task stops the paused clock from advancing while the sockets are busy.
    let (_clock_guard, guard_receiver) = mpsc::channel::<()>();
    tokio::task::spawn_blocking(move || guard_receiver.recv());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let builder = Keel::grpc()
        .endpoints([format!("http://{}", listener.local_addr().unwrap())])
        .deadline(Duration::from_secs(3600))
        .retry(RetrySettings::default().attempts(1));
    let channel = builder.build().unwrap().channel();
    let send = || {
        let request = Request::post("/pay.Payments/Watch").body(tonic::body::Body::empty());
        call(&channel, request.unwrap())
    };

    let (head_sender, head_receiver) = oneshot::channel();
    let first_call = async {
        if let Ok(response) = send().await {
            head_sender.send(()).unwrap();
            response.into_body().collect().await.unwrap_err();
        }
    };
    let first_connection = async {
        let mut connection = Connection::accept(&listener).await;
        if let Closure::TooManyPings { last_stream_id, has_response_head } = closure {
            if has_response_head {
                connection.write_frame(HEADERS, END_HEADERS, 1, &[STATUS_200]).await;
                head_receiver.await.unwrap();
            }
            assert!((20..24).contains(&connection.wait_for_ping().await));
            connection.send_too_many_pings(last_stream_id).await;
        }
        connection.0.shutdown().await.unwrap();
        // Closing with unread bytes would send a reset, which could overtake the GOAWAY.
        _ = connection.0.read_to_end(&mut Vec::new()).await;
    };
    tokio::join!(first_call, first_connection);

    tokio::select! {
        result = send() => panic!("the second call ended with {result:?}"),
        interval = async { Connection::accept(&listener).await.wait_for_ping().await } => interval,
    }
}

#[tokio::test(start_paused = true)]
async fn too_many_pings_doubles_interval() {
    for (last_stream_id, has_response_head) in [(0, false), (1, false), (1, true)] {
        let closure = Closure::TooManyPings { last_stream_id, has_response_head };
        let interval = measure_interval_after(closure).await;
        assert!((40..44).contains(&interval), "{interval} s: {last_stream_id} {has_response_head}");
    }
}

#[tokio::test(start_paused = true)]
async fn close_before_ping_keeps_interval() {
    let interval = measure_interval_after(Closure::BeforeAnyPing).await;
    assert!((20..24).contains(&interval), "{interval} s");
}
