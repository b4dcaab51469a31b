//! A hyper-util client under the HTTP preset.

use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower_keel::http::Attempts;
use tower_keel::{BoxError, Keel};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = keel_examples::flaky_price().await?;

    let hyper = Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>();
    let client = Keel::http().deadline(Duration::from_secs(10)).build()?.layer(hyper);
    let response = client.request(Request::get(url).body(Full::default())?).await?;

    for attempt in Attempts::of(response.extensions()) {
        println!("{attempt}");
    }
    println!("price: {:?}", response.collect().await?.to_bytes());
    Ok(())
}
