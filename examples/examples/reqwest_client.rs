//! A reqwest client under the HTTP preset.

use reqwest::redirect::Policy;
use tower_keel::{BoxError, Keel};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = keel_examples::flaky_price().await?;

    let client = Keel::http().build()?.reqwest(reqwest::Client::builder(), Policy::default())?;
    let price = client.get(url).send().await?.error_for_status()?.text().await?;

    println!("price: {price}");
    Ok(())
}
