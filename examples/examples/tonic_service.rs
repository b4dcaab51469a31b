//! A tonic server and a generated client, each under its preset.

use keel_examples::Till;
use keel_examples::pay::Order;
use keel_examples::pay::payments_client::PaymentsClient;
use keel_examples::pay::payments_server::PaymentsServer;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tower_keel::{BoxError, Keel};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let channel = Endpoint::try_from(format!("http://{}", incoming.local_addr()?))?.connect_lazy();

    let server =
        Server::builder().layer(Keel::server().build()?).add_service(PaymentsServer::new(Till));
    tokio::spawn(server.serve_with_incoming(incoming));

    let keel = Keel::grpc().idempotent(["/pay.Payments/Get"]).streaming(["/pay.Payments/Watch"]);
    let mut payments = PaymentsClient::new(keel.build()?.layer(channel));

    let receipt = payments.get(Order { amount: 120, ..Order::default() }).await?;
    println!("amount: {}", receipt.get_ref().amount);
    Ok(())
}
