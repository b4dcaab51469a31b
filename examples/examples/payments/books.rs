//! Where the charges are kept: beside the idempotency records.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{anyhow, bail};
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use serde::Serialize;
use sqlx::postgres::PgPoolOptions;
use sqlx::{Connection, PgConnection, PgPool, SqlitePool};
use tower_keel::idempotency::{PostgresStore, RedisStore, SqliteStore};
use tower_keel::{IdempotencyLayer, MemoryStore, Scope};

use crate::api::Caller;

pub const INSERT_CHARGE: &str = "INSERT INTO charges (caller, amount) VALUES ($1, $2) RETURNING id";
const SELECT_CHARGES: &str = "SELECT id, amount FROM charges WHERE caller = $1";

const SQLITE_TABLE: &str = "
    CREATE TABLE IF NOT EXISTS charges (id INTEGER PRIMARY KEY, caller TEXT NOT NULL, amount INTEGER NOT NULL);
    CREATE INDEX IF NOT EXISTS charges_caller ON charges (caller)";

// The lock lets replicas start together. Creating the index waits for every open charge, even when
// it exists, so that is tried only with the table.
const POSTGRES_TABLE: &str = "DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('charges'));
    IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'charges') THEN
        CREATE TABLE charges (id BIGSERIAL PRIMARY KEY, caller TEXT NOT NULL, amount BIGINT NOT NULL);
        CREATE INDEX ON charges (caller);
    END IF;
END $$";

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Charge {
    pub id: i64,
    pub amount: i64,
}

#[derive(Clone)]
pub enum Books {
    Memory(Arc<Mutex<Vec<(String, i64)>>>),
    Redis(Arc<RedisBooks>),
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

/// Opens the books that `url` names, and a layer whose records are in the same place.
pub async fn open(url: &str) -> anyhow::Result<(Books, IdempotencyLayer)> {
    let scope = Scope::extension::<Caller>();
    Ok(match url.split_once("://") {
        None if url == "memory" => {
            (Books::Memory(Arc::default()), IdempotencyLayer::new(MemoryStore::new(), scope))
        }
        Some(("redis", _)) => {
            let store = RedisStore::connect(url).await?;
            let books = RedisBooks { client: redis::Client::open(url)?, shared: <_>::default() };
            (Books::Redis(Arc::new(books)), IdempotencyLayer::new(store, scope))
        }
        Some(("sqlite", file)) if !file.is_empty() => {
            let store = SqliteStore::open(file).await?;
            sqlx::raw_sql(SQLITE_TABLE).execute(store.pool()).await?;
            (Books::Sqlite(store.pool().clone()), IdempotencyLayer::transactional(store, scope))
        }
        Some(("postgres" | "postgresql", _)) => {
            // A pool would report a refused connection only as a timeout.
            let connection = PgConnection::connect(url).await;
            let mut connection = connection.map_err(|error| anyhow!("PostgreSQL: {error}"))?;
            sqlx::raw_sql(POSTGRES_TABLE).execute(&mut connection).await?;
            let store = PostgresStore::new(postgres_pool().connect_lazy(url)?);
            store.create_schema().await?;
            (Books::Postgres(store.pool().clone()), IdempotencyLayer::transactional(store, scope))
        }
        _ => bail!("--store must be memory, sqlite://FILE, postgres://… or redis://…"),
    })
}

/// By default a pool pings before each use, which doubles the round trips that a request waits for.
fn postgres_pool() -> PgPoolOptions {
    let options = PgPoolOptions::new().max_connections(30).acquire_timeout(TIMEOUT);
    options.test_before_acquire(false).before_acquire(|connection, state| {
        let fresh = state.idle_for < Duration::from_millis(100);
        Box::pin(async move { Ok(fresh || connection.ping().await.is_ok()) })
    })
}

impl Books {
    /// Writes a charge outside any transaction, and returns its number.
    pub async fn append(&self, caller: &str, amount: i64) -> anyhow::Result<i64> {
        match self {
            Self::Memory(charges) => {
                let mut charges = charges.lock().expect("no holder panics");
                charges.push((caller.to_owned(), amount));
                Ok(charges.len().try_into()?)
            }
            Self::Redis(redis) => {
                let mut connection = redis.connection().await?;
                let id: i64 = connection.incr("payments:last-id", 1).await?;
                let () = connection.hset(hash_of(caller), id, amount).await?;
                Ok(id)
            }
            Self::Sqlite(_) | Self::Postgres(_) => bail!("SQL charges go through the transaction"),
        }
    }

    pub async fn charges(&self, caller: &str) -> anyhow::Result<Vec<Charge>> {
        let mut rows: Vec<(i64, i64)> = match self {
            Self::Memory(charges) => (1..)
                .zip(charges.lock().expect("no holder panics").iter())
                .filter_map(|(id, (owner, amount))| (owner == caller).then_some((id, *amount)))
                .collect(),
            Self::Redis(redis) => redis.connection().await?.hgetall(hash_of(caller)).await?,
            Self::Sqlite(pool) => {
                sqlx::query_as(SELECT_CHARGES).bind(caller).fetch_all(pool).await?
            }
            Self::Postgres(pool) => {
                sqlx::query_as(SELECT_CHARGES).bind(caller).fetch_all(pool).await?
            }
        };
        rows.sort_unstable();
        Ok(rows.into_iter().map(|(id, amount)| Charge { id, amount }).collect())
    }
}

pub struct RedisBooks {
    client: redis::Client,
    shared: tokio::sync::Mutex<Option<MultiplexedConnection>>,
}

impl RedisBooks {
    /// A connection that has just answered. A charge that fails is not tried again, so it must not
    /// be the way to find out that Redis has restarted.
    async fn connection(&self) -> redis::RedisResult<MultiplexedConnection> {
        let known = self.shared.lock().await.clone();
        if let Some(mut connection) = known
            && connection.ping::<()>().await.is_ok()
        {
            return Ok(connection);
        }
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(Some(TIMEOUT));
        let connection = self.client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(self.shared.lock().await.insert(connection).clone())
    }
}

fn hash_of(caller: &str) -> String {
    format!("payments:charges:{caller}")
}
