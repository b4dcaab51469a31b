//! Serves the last good value from a cache while the breaker is open.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use moka::sync::Cache;
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_keel::{BoxError, CircuitBreakerLayer, Error, ErrorKind, FallbackLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let cache =
        Cache::builder().max_capacity(10_000).time_to_live(Duration::from_secs(600)).build();
    let is_down = Arc::new(AtomicBool::new(false));

    let (fresh, backend_down) = (cache.clone(), is_down.clone());
    let fetch_price = service_fn(move |item: String| {
        let price =
            if backend_down.load(Relaxed) { Err(io::Error::other("down")) } else { Ok(120) };
        std::future::ready(price.inspect(|&price| fresh.insert(item, price)))
    });

    let is_open = |error: &Error| error.kind() == ErrorKind::CircuitOpen;
    let last_good = move |item: String, error| std::future::ready(cache.get(&item).ok_or(error));
    let prices = ServiceBuilder::new()
        .layer(FallbackLayer::when(is_open, String::clone, last_good))
        .layer(CircuitBreakerLayer::call())
        .service(fetch_price);

    println!("healthy: {}", prices.clone().oneshot("rope".into()).await?);
    is_down.store(true, Relaxed);
    for call in 1..=20 {
        match prices.clone().oneshot("rope".into()).await {
            Ok(price) => println!("call {call}: {price} from the cache"),
            Err(error) => println!("call {call}: {error:#}"),
        }
    }
    Ok(())
}
