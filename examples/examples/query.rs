//! A SQL query and a Redis command, each under `Keel::call`.
//!
//! ```sh
//! cargo run --example query --features stores -- redis://127.0.0.1:6379
//! ```

use std::time::Duration;

use redis::{AsyncTypedCommands, RedisError};
use sqlx::SqlitePool;
use tower_keel::{BoxError, Keel};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    query_a_database().await?;
    match std::env::args().nth(1) {
        Some(url) => command_redis(&url).await,
        None => Ok(()),
    }
}

async fn query_a_database() -> Result<(), BoxError> {
    let pool = SqlitePool::connect("sqlite::memory:").await?;
    let is_transient =
        |error: &sqlx::Error| matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut);
    let database =
        Keel::call(is_transient).name("database").deadline(Duration::from_secs(2)).build()?;

    let stock_up =
        "CREATE TABLE prices (item TEXT, price INTEGER); INSERT INTO prices VALUES ('rope', 120)";
    database.once(sqlx::raw_sql(stock_up).execute(&pool)).await?;
    for item in ["rope", "anchor"] {
        let query =
            || sqlx::query_scalar::<_, i64>("SELECT price FROM prices WHERE item = $1").bind(item);
        match database
            .repeatable(|| query().fetch_one(&pool))
            .await
            .map_err(|error| error.into_inner())
        {
            Ok(price) => println!("{item}: {price}"),
            Err(Ok(sqlx::Error::RowNotFound)) => println!("{item}: not sold here"),
            Err(Ok(error)) => return Err(error.into()),
            Err(Err(timeout_or_refusal)) => return Err(timeout_or_refusal.into()),
        }
    }
    Ok(())
}

async fn command_redis(url: &str) -> Result<(), BoxError> {
    let connection = redis::Client::open(url)?.get_connection_manager().await?;
    let cache = Keel::call(RedisError::is_io_error)
        .name("cache")
        .deadline(Duration::from_secs(1))
        .build()?;

    // A second INCR would count the visit twice, while a second GET does no harm.
    cache.once(connection.clone().incr("example:visits", 1)).await?;
    let visits = cache.read(async || connection.clone().get("example:visits").await).await?;
    println!("visits: {}", visits.unwrap_or_default());
    Ok(())
}
