//! Servers and clients on loopback.

use axum::Router;
use axum::serve::ListenerExt;
use bytes::Bytes;
use http::Uri;
use http_body_util::Full;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::net::TcpSocket;

pub type HyperClient = Client<HttpConnector, Full<Bytes>>;

/// Serves `app` on a free port until the runtime ends, and returns its address.
pub fn serve(app: Router) -> anyhow::Result<Uri> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(1024)?;
    let uri = format!("http://{}/", listener.local_addr()?).parse()?;
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    tokio::spawn(axum::serve(listener, app.into_make_service()).into_future());
    Ok(uri)
}

pub fn hyper_client() -> HyperClient {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).build(connector)
}
