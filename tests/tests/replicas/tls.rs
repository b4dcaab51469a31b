//! An `https://` endpoint of a gRPC preset uses TLS.

use keel_examples::Till;
use keel_examples::pay::Order;
use keel_examples::pay::payments_client::PaymentsClient;
use keel_examples::pay::payments_server::PaymentsServer;
use keel_tests::loopback::listen;
use keel_tests::ms;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, Server, ServerTlsConfig};
use tower_keel::{Error, Keel};

/// The content type of a TLS handshake record (RFC 8446, section 5.1).
const TLS_HANDSHAKE: u8 = 22;

#[tokio::test]
async fn https_endpoint_starts_handshake() {
    let (sender, mut first_bytes) = mpsc::unbounded_channel();
    let origin = listen(move |mut socket| {
        let sender = sender.clone();
        async move { sender.send(socket.read_u8().await.ok()) }
    });
    let origin = origin.await.replace("http:", "https:");
    let keel = Keel::grpc().endpoints([origin]).connect_timeout(ms(20_000)).build().unwrap();
    PaymentsClient::new(keel.channel()).charge(Order::default()).await.unwrap_err();
    assert_eq!(first_bytes.recv().await.unwrap(), Some(TLS_HANDSHAKE));
}

#[tokio::test]
async fn certificate_is_verified() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let identity = Identity::from_pem(issued.cert.pem(), issued.signing_key.serialize_pem());
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let origin = format!("https://{}", incoming.local_addr().unwrap());
    let mut server =
        Server::builder().tls_config(ServerTlsConfig::new().identity(identity)).unwrap();
    tokio::spawn(server.add_service(PaymentsServer::new(Till)).serve_with_incoming(incoming));
    let keel = Keel::grpc().endpoints([origin]).connect_timeout(ms(20_000)).build().unwrap();
    let order = Order { amount: 1, ..Order::default() };

    let status = PaymentsClient::new(keel.channel()).charge(order.clone()).await.unwrap_err();
    let error = Error::from(status);
    assert!(!error.may_have_run());
    assert!(format!("{error:#}").contains("certificate"), "{error:#}");

    let config = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(issued.cert.pem()));
    let channel = keel.channel_with(move |endpoint| endpoint.tls_config(config.clone()));
    PaymentsClient::new(channel).charge(order).await.unwrap();
}
