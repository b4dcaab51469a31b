//! Real clients and servers on loopback sockets.

mod at_most_once;
mod chains;
mod composition;
mod grpc;
mod hyper_client;
mod middleware;
mod random_faults;
mod reconnection;
mod replicas;
mod reqwest_client;
mod servers;

use axum::Router;
use keel_examples::Till;
use keel_examples::pay::Order;
use keel_examples::pay::payments_client::PaymentsClient;
use keel_examples::pay::payments_server::PaymentsServer;
use keel_tests::ms;
use tonic::transport::{Channel, Endpoint};
use tower_keel::preset::{ClientBuilder, GrpcOptions, GrpcService, HttpOptions};
use tower_keel::{Keel, RetrySettings};

fn quick_retries() -> RetrySettings {
    RetrySettings::default().backoff(ms(2))
}

fn http_keel() -> ClientBuilder<HttpOptions> {
    Keel::http().retry(quick_retries())
}

fn grpc_keel() -> ClientBuilder<GrpcOptions> {
    Keel::grpc().retry(quick_retries())
}

async fn serve_app(app: Router) -> String {
    keel_examples::serve(app).await.unwrap()
}

fn channel(origin: &str) -> Channel {
    Endpoint::try_from(origin.to_owned()).unwrap().connect_lazy()
}

fn payments(
    keel: ClientBuilder<GrpcOptions>,
    origin: &str,
) -> PaymentsClient<GrpcService<Channel>> {
    PaymentsClient::new(keel.build().unwrap().layer(channel(origin)))
}

fn order(amount: u64) -> Order {
    Order { amount, ..Order::default() }
}

/// Serves [`Till`] with tonic's server under the given layers, and returns its origin.
macro_rules! serve_till {
    ($($layer:expr),*) => {{
        let incoming = tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let origin = format!("http://{}", incoming.local_addr().unwrap());
        let server = tonic::transport::Server::builder()$(.layer($layer))*.add_service($crate::till());
        tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));
        origin
    }};
}
use serve_till;

fn till() -> PaymentsServer<Till> {
    PaymentsServer::new(Till)
}

/// A layer that replaces its inner service with `backend`.
fn replaced_by<S: Clone, Inner>(
    backend: &S,
) -> impl tower::Layer<Inner, Service = S> + Clone + use<S, Inner> {
    let backend = backend.clone();
    tower::layer::layer_fn(move |_: Inner| backend.clone())
}
