//! The store on Redis or Valkey.

mod connection;
mod reconnect;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, IntoConnectionInfo};

use self::reconnect::ReconnectingClient;
use crate::error::StoreError;
use crate::outcome::Outcome;
use crate::record::{Claim, Record, Token};
use crate::store::Store;

/// Each script touches one key, so it runs on any cluster. All take the same first arguments.
macro_rules! script {
    ($body:literal) => {
        concat!(
            "local key, token, lease, retention = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
            local time = redis.call('TIME')
            local now = time[1] * 1000 + math.floor(time[2] / 1000)
            local function start_lease()
              redis.call('HSET', key, 'token', token, 'lease_end', string.format('%.0f', now + lease))
              redis.call('PEXPIRE', key, string.format('%.0f', lease + retention))
            end
            local function is_held()
              return redis.call('HGET', key, 'token') == token and redis.call('HEXISTS', key, 'outcome') == 0
            end
            ",
            $body
        )
    };
}

const CLAIM: &str = script!(
    "if redis.call('EXISTS', key) == 0 then start_lease() end
    local record = redis.call('HMGET', key, 'token', 'lease_end', 'outcome')
    return {record[1], tonumber(record[2]) <= now and 1 or 0, record[3]}"
);

// A full server rejects only a script's first write, and never PEXPIRE. So these two start with it,
// and a handler that was admitted can always finish.
const RENEW: &str = script!(
    "if not is_held() then return 0 end
    redis.call('PEXPIRE', key, retention)
    start_lease()
    return 1"
);
const COMPLETE: &str = script!(
    "if not is_held() then return 0 end
    redis.call('PEXPIRE', key, retention)
    redis.call('HSET', key, 'outcome', ARGV[4])
    return 1"
);
const RELEASE: &str = script!("return is_held() and redis.call('DEL', key) or 0");

const REQUIRED_PERMISSIONS: &str = "+eval +time +exists +hget +hmget +hexists +hset +pexpire +del";

/// The lease and the retention of the record that `connect` writes to check permissions.
const PROBE_DURATION: Duration = Duration::from_secs(15);

/// The options of a [`RedisStore`]. Applications set them with tower-keel's `RedisSettings`.
#[derive(Clone, Debug)]
pub struct RedisOptions {
    /// The prefix of each record's key.
    pub prefix: String,
    /// Whether to connect to a server that may evict records.
    pub allow_eviction: bool,
}

impl Default for RedisOptions {
    fn default() -> Self {
        Self { prefix: "keel:idempotency:".to_owned(), allow_eviction: false }
    }
}

/// A store on Redis or Valkey: one server or a cluster.
///
/// At-most-once execution holds only while the server keeps its writes. That needs `maxmemory-policy
/// noeviction`, `appendonly yes` and `appendfsync always`, and no failover to a replica that is
/// behind. The store reconnects by itself, and clones share the connection.
#[derive(Clone)]
pub struct RedisStore {
    client: Arc<ReconnectingClient>,
    prefix: Arc<str>,
}

impl RedisStore {
    /// Connects to a server, or to the cluster that it is a node of, by a URL such as
    /// `redis://127.0.0.1:6379`. A `rediss://` URL uses the crypto provider of your rustls.
    ///
    /// # Errors
    ///
    /// If the server cannot be reached, if the user lacks a required permission, or if any node has
    /// a policy that may evict them.
    pub async fn connect(server: impl IntoConnectionInfo) -> Result<Self, StoreError> {
        Self::connect_with(server, RedisOptions::default()).await
    }

    /// Like [`connect`](Self::connect), with tower-keel's `RedisSettings`.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub async fn connect_with(
        server: impl IntoConnectionInfo,
        settings: impl Into<RedisOptions>,
    ) -> Result<Self, StoreError> {
        let address = server.into_connection_info().map_err(StoreError::failed)?;
        let options: RedisOptions = settings.into();
        let client = ReconnectingClient::connect(address, options.allow_eviction).await?;
        let store = Self { client, prefix: options.prefix.into() };
        match store.check_permissions().await {
            Ok(()) | Err(StoreError::Full) => Ok(store),
            Err(StoreError::Failed(cause)) => Err(StoreError::failed(format!(
                "{cause}; the store needs a primary, and a user with `~{}* {REQUIRED_PERMISSIONS}`",
                store.prefix
            ))),
        }
    }

    /// Uses every command once, so that a missing permission fails now and not during a request.
    async fn check_permissions(&self) -> Result<(), StoreError> {
        let claim = Claim::random(PROBE_DURATION, PROBE_DURATION);
        self.claim(&claim).await?;
        self.release(&claim).await?;
        Ok(())
    }

    /// Sends the script's text each time, so a restarted or new node needs no extra round trip.
    fn build_command(&self, script: &str, claim: &Claim) -> Cmd {
        let mut command = redis::cmd("EVAL");
        command.arg(script).arg(1).arg(format!("{}{}", self.prefix, claim.id));
        command.arg(claim.token.as_bytes()).arg(claim.lease_millis()).arg(claim.retention_millis());
        command
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

impl Store for RedisStore {
    async fn claim(&self, claim: &Claim) -> Result<Record, StoreError> {
        let (token, lease_ended, outcome): (Vec<u8>, bool, Option<Vec<u8>>) =
            self.client.run_command(&self.build_command(CLAIM, claim), claim.timeout).await?;
        Ok(Record::new(Token::from_bytes(&token)?, lease_ended, outcome.map(Outcome::from_bytes)))
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.client.run_command(&self.build_command(RENEW, claim), claim.timeout).await
    }

    async fn complete(&self, claim: &Claim, outcome: &Outcome) -> Result<bool, StoreError> {
        self.client
            .run_command(
                self.build_command(COMPLETE, claim).arg(&outcome.to_bytes()[..]),
                claim.timeout,
            )
            .await
    }

    async fn release(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.client.run_command(&self.build_command(RELEASE, claim), claim.timeout).await
    }
}
