//! gRPC calls to a tonic server that echoes.

use bytes::Bytes;
use futures_util::TryStreamExt;
use keel_examples::Till;
use keel_examples::pay::Order;
use keel_examples::pay::payments_client::PaymentsClient;
use keel_examples::pay::payments_server::PaymentsServer;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tower_keel::Keel;
use tower_keel::preset::GrpcService;

use super::comparison::{Comparison, Exchange};

/// Creates the same exchange for both clients. A macro avoids naming tonic's trait bounds.
macro_rules! comparison {
    ($order:expr, $expected:expr, $call:expr) => {{
        let (bare, keel) = connect().await?;
        Comparison([
            Exchange::new((bare, $order.clone()), $expected, $call),
            Exchange::new((keel, $order), $expected, $call),
        ])
    }};
}

pub async fn unary(memo: &Bytes) -> anyhow::Result<Comparison> {
    let order = Order { amount: 1, memo: memo.clone() };
    Ok(comparison!(order, memo.len(), async |(mut client, order)| {
        Ok(client.get(order).await?.into_inner().memo.len())
    }))
}

/// One request, whose response is a stream of `messages`.
pub async fn stream(messages: usize, memo: &Bytes) -> anyhow::Result<Comparison> {
    let order = Order { amount: messages as u64, memo: memo.clone() };
    Ok(comparison!(order, messages * memo.len(), async |(mut client, order)| {
        let receipts = client.watch(order).await?.into_inner();
        Ok(receipts.try_fold(0, async |bytes, receipt| Ok(bytes + receipt.memo.len())).await?)
    }))
}

/// Starts a server, and connects a bare client and one under the preset.
async fn connect() -> anyhow::Result<(PaymentsClient<Channel>, PaymentsClient<GrpcService<Channel>>)>
{
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    let endpoint = Channel::from_shared(format!("http://{}", incoming.local_addr()?))?;
    tokio::spawn(Server::builder().serve_with_incoming(PaymentsServer::new(Till), incoming));

    // Both methods are idempotent, so that their requests are recorded for a retry.
    let preset =
        Keel::grpc().idempotent(["/pay.Payments/*"]).streaming(["/pay.Payments/Watch"]).build()?;
    let bare = endpoint.connect().await?;
    let keel = preset.layer(endpoint.connect().await?);
    Ok((PaymentsClient::new(bare), PaymentsClient::new(keel)))
}
