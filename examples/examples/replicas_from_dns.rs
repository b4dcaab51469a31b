//! Balances calls over the addresses of a DNS name, and refreshes them periodically.

use std::time::Duration;

use tower_keel::{BoxError, Keel};

async fn origins_of(name: &str) -> std::io::Result<Vec<String>> {
    Ok(tokio::net::lookup_host(name).await?.map(|address| format!("http://{address}")).collect())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = keel_examples::serve(axum::Router::new().fallback("in stock")).await?;
    let name = server.replace("http://127.0.0.1", "localhost");

    let keel = Keel::http().endpoints(origins_of(&name).await?).build()?;
    let handle = keel.handle();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(10)).await;
            // A look-up that fails, or finds nothing, leaves the last good set in place.
            if let Err(error) = handle.set_endpoints(origins_of(&name).await.unwrap_or_default()) {
                eprintln!("{error}");
            }
        }
    });

    let client = keel.reqwest(reqwest::Client::builder().no_proxy(), Default::default())?;
    println!("{}", client.get("http://stock/items/7").send().await?.text().await?);
    Ok(())
}
