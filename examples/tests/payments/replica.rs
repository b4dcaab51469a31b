//! A process of the payments example, and a client for it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::servers::{free_port, unique_name};

pub type HttpClient = Client<HttpConnector, Full<Bytes>>;

pub fn create_http_client() -> HttpClient {
    Client::builder(TokioExecutor::new()).build_http()
}

/// Serializes the CPU-heavy tests, so that they do not delay each other's store operations.
pub async fn lock_heavy_tests() -> impl Sized {
    static LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    LOCK.lock().await
}

pub fn create_sqlite_url() -> (String, TempDir) {
    let directory = TempDir::new().unwrap();
    (format!("sqlite://{}/payments.db", directory.path().display()), directory)
}

pub fn find_binary() -> PathBuf {
    crate::common::find_example("payments")
}

pub struct Replica {
    pub port: u16,
    pub process: Child,
    command: Command,
}

impl Replica {
    pub async fn start(store: &str, lease: Duration) -> Self {
        let port = free_port();
        let mut command = Command::new(find_binary());
        command.args(["--listen", &format!("127.0.0.1:{port}"), "--store", store]);
        command.args(["--lease", &format!("{}ms", lease.as_millis())]);
        command.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        Self { port, process: Self::spawn(&mut command).await, command }
    }

    pub async fn start_pair(store: &str, lease: Duration) -> [Self; 2] {
        tokio::join!(Self::start(store, lease), Self::start(store, lease)).into()
    }

    /// Sends it SIGKILL, unless it has exited, and starts it again.
    pub async fn restart(&mut self) {
        self.process.kill().await.ok();
        self.process = Self::spawn(&mut self.command).await;
    }

    async fn spawn(command: &mut Command) -> Child {
        let mut process = command.spawn().unwrap();
        let line = BufReader::new(process.stdout.as_mut().unwrap()).lines().next_line().await;
        assert!(
            line.unwrap().is_some_and(|line| line.starts_with("listening")),
            "{command:?} exited before it listened"
        );
        process
    }
}

/// A caller that no other test uses. An order's number is both its key and its amount.
#[derive(Clone)]
pub struct Caller {
    pub name: String,
    pub http: HttpClient,
}

impl Caller {
    pub fn new() -> Self {
        Self { name: unique_name(), http: create_http_client() }
    }

    /// For thousands of requests at once, without a socket for each.
    pub fn with_http2(self) -> Self {
        Self { http: Client::builder(TokioExecutor::new()).http2_only(true).build_http(), ..self }
    }

    fn create_request(&self, port: u16) -> http::request::Builder {
        Request::get(format!("http://127.0.0.1:{port}/charges"))
            .header("authorization", format!("Bearer {}", self.name))
    }

    pub fn create_order(&self, port: u16, number: u64, delay: Duration) -> Request<Full<Bytes>> {
        let body = json!({"amount": number, "delay_ms": delay.as_millis()}).to_string();
        let request =
            self.create_request(port).method("POST").header("content-type", "application/json");
        request.header("idempotency-key", number).body(body.into()).unwrap()
    }

    pub async fn send(&self, request: Request<Full<Bytes>>) -> Response<Value> {
        read_response(self.http.request(request).await.unwrap()).await.unwrap()
    }

    /// The id of each order's charge. Panics if an order was charged twice.
    pub async fn get_charge_ids(&self, port: u16) -> BTreeMap<u64, u64> {
        let response = self.send(self.create_request(port).body(Full::default()).unwrap()).await;
        let mut ids = BTreeMap::new();
        for charge in response.body().as_array().unwrap_or_else(|| panic!("{response:?}")) {
            let previous_id = ids.insert(charge["amount"].as_u64().unwrap(), get_id(charge));
            assert_eq!(previous_id, None, "charged twice: {charge}");
        }
        ids
    }
}

/// `None` if the body was truncated. Text that is not JSON becomes a JSON string.
pub async fn read_response(response: Response<impl BodyExt>) -> Option<Response<Value>> {
    let (head, body) = response.into_parts();
    let body = body.collect().await.ok()?.to_bytes();
    let value =
        serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into());
    Some(Response::from_parts(head, value))
}

pub fn get_id(charge: &Value) -> u64 {
    charge["id"].as_u64().unwrap()
}

pub fn is_replayed(response: &Response<Value>) -> bool {
    response.headers().contains_key("idempotent-replayed")
}

pub fn is_outcome_unknown(response: &Response<Value>) -> bool {
    response.status() == 500 && response.body().to_string().contains("outcome unknown")
}
