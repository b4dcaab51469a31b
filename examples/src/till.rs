//! A gRPC service with all four kinds of call.

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::{Request, Response, Result, Streaming};

use crate::pay::payments_server::Payments;
use crate::pay::{Order, Receipt};

/// Responds to each order with a receipt for the same amount and memo.
#[derive(Clone, Copy, Debug)]
pub struct Till;

impl From<Order> for Receipt {
    fn from(Order { amount, memo }: Order) -> Self {
        Self { amount, memo }
    }
}

#[tonic::async_trait]
impl Payments for Till {
    type WatchStream = BoxStream<'static, Result<Receipt>>;
    type SessionStream = BoxStream<'static, Result<Receipt>>;

    async fn get(&self, order: Request<Order>) -> Result<Response<Receipt>> {
        Ok(Response::new(order.into_inner().into()))
    }

    async fn charge(&self, order: Request<Order>) -> Result<Response<Receipt>> {
        self.get(order).await
    }

    /// Streams `amount` receipts.
    async fn watch(&self, order: Request<Order>) -> Result<Response<Self::WatchStream>> {
        let Order { amount, memo } = order.into_inner();
        let receipt = move |amount| Ok(Receipt { amount, memo: memo.clone() });
        Ok(Response::new(stream::iter(1..=amount).map(receipt).boxed()))
    }

    /// Returns one receipt for the sum of the amounts.
    async fn batch(&self, orders: Request<Streaming<Order>>) -> Result<Response<Receipt>> {
        let amount =
            orders.into_inner().try_fold(0, async |sum, order| Ok(sum + order.amount)).await?;
        Ok(Response::new(Receipt { amount, ..Receipt::default() }))
    }

    async fn session(
        &self,
        orders: Request<Streaming<Order>>,
    ) -> Result<Response<Self::SessionStream>> {
        Ok(Response::new(orders.into_inner().map_ok(Receipt::from).boxed()))
    }
}
