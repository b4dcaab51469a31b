//! Connects to a server or a cluster, and checks that it cannot evict records.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{MultipleNodeRoutingInfo, ResponsePolicy, RoutingInfo};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, InfoDict,
    RedisError, RedisResult, Value,
};
use tokio::time;

use crate::error::StoreError;

pub(super) struct Connection {
    address: ConnectionInfo,
    topology: Topology,
    /// Each node's INFO. It is empty if the user lacks that permission.
    nodes: Vec<InfoDict>,
}

#[derive(Clone)]
enum Topology {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub(super) async fn open(
        address: ConnectionInfo,
        allow_eviction: bool,
        timeout: Duration,
    ) -> Result<Self, StoreError> {
        if matches!(address.addr(), ConnectionAddr::TcpTls { .. }) {
            require_crypto_provider()?;
        }
        let (topology, nodes) = time::timeout(timeout, connect(&address, timeout))
            .await
            .map_err(|_| {
                StoreError::failed(format!(
                    "connecting to Redis exceeded its timeout ({timeout:?})"
                ))
            })?
            .map_err(StoreError::failed)?;
        for node in &nodes {
            let policy: Option<String> = node.get("maxmemory_policy");
            if !allow_eviction && policy.as_deref() != Some("noeviction") {
                return Err(StoreError::failed(format!(
                    "the server's maxmemory-policy is {}, so it may evict a record and let its \
                     handler run twice; set it to noeviction, or set RedisSettings::allow_eviction",
                    policy.as_deref().unwrap_or("not reported"),
                )));
            }
        }
        Ok(Self { address, topology, nodes })
    }

    pub(super) async fn reopen(
        &self,
        allow_eviction: bool,
        timeout: Duration,
    ) -> Result<Self, StoreError> {
        Self::open(self.address.clone(), allow_eviction, timeout).await
    }

    pub(super) fn log_durability_warnings(&self) {
        if self.nodes.is_empty() {
            tracing::warn!(
                "this Redis user may not run INFO, so the eviction policy was not checked"
            );
        }
        if self.nodes.iter().any(|node| node.get("aof_enabled") == Some(false)) {
            tracing::warn!("Redis has appendonly off, so a restart may lose idempotency records");
        }
    }

    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.topology.clone() {
            Topology::Server(mut server) => command.query_async(&mut server).await,
            Topology::Cluster(mut cluster) => command.query_async(&mut cluster).await,
        }
    }

    /// Whether a new connection might avoid `error`. A cluster client recovers from the rest itself.
    pub(super) fn needs_reconnect(&self, error: &RedisError) -> bool {
        match self.topology {
            Topology::Server(_) => error.code() != Some("OOM"),
            Topology::Cluster(_) => error.is_unrecoverable_error() || error.is_timeout(),
        }
    }
}

async fn connect(
    address: &ConnectionInfo,
    timeout: Duration,
) -> RedisResult<(Topology, Vec<InfoDict>)> {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let mut server = Client::open(address.clone())?
        .get_multiplexed_async_connection_with_config(&config)
        .await?;
    let info: Option<InfoDict> = match redis::cmd("INFO").query_async(&mut server).await {
        Err(error) if error.code() == Some("NOPERM") => None,
        info => Some(info?),
    };
    let is_cluster = match &info {
        Some(info) => info.get("cluster_enabled") == Some(true),
        None => {
            let hello: std::collections::HashMap<String, Value> =
                redis::cmd("HELLO").query_async(&mut server).await?;
            hello.get("mode") == Some(&Value::BulkString(b"cluster".into()))
        }
    };
    if !is_cluster {
        return Ok((Topology::Server(server), Vec::from_iter(info)));
    }

    let client = ClusterClient::builder([address.clone()]).response_timeout(timeout).build()?;
    let mut cluster = client.get_async_connection().await?;
    let mut nodes: Vec<(String, InfoDict)> = Vec::new();
    if info.is_some() {
        // Replicas too, since any of them may be promoted.
        let all_nodes = (MultipleNodeRoutingInfo::AllNodes, Some(ResponsePolicy::Special));
        let responses =
            cluster.route_command(redis::cmd("INFO"), RoutingInfo::MultiNode(all_nodes));
        nodes = redis::from_redis_value(responses.await?)?;
    }
    Ok((Topology::Cluster(cluster), nodes.into_iter().map(|(_, info)| info).collect()))
}

/// rustls cannot report whether it has a default provider, and would panic in the client library.
#[allow(deprecated, reason = "it is the call that the client library makes")]
fn require_crypto_provider() -> Result<(), StoreError> {
    std::panic::catch_unwind(|| drop(rustls::ClientConfig::builder())).map_err(|_| {
        StoreError::failed(
            "rediss:// needs a crypto provider: add rustls to your dependencies, and call \
             rustls::crypto::aws_lc_rs::default_provider().install_default() first",
        )
    })
}
