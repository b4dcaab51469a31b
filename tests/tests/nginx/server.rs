//! A private nginx, in front of a backend that counts how often each write runs.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::map_request;
use keel_examples::Till;
use keel_examples::pay::payments_server::PaymentsServer;
use keel_tests::wait_until;
use rustls::pki_types::CertificateDer;
use tempfile::TempDir;
use tower_keel::{IdempotencyLayer, MemoryStore, Scope};

pub struct Nginx {
    pub http1: String,
    pub http2: String,
    pub tls: String,
    pub certificate: CertificateDer<'static>,
    runs: Arc<Mutex<HashMap<String, u32>>>,
    process: Child,
    _directory: TempDir,
}

impl Nginx {
    /// Starts nginx with a keep-alive timeout of `idle`.
    pub async fn start(idle: Duration) -> Self {
        let runs = Arc::<Mutex<HashMap<String, u32>>>::default();
        let counted = runs.clone();
        let count = move |request: Request| {
            if let Some(write) = request.headers().get("write") {
                *counted.lock().unwrap().entry(write.to_str().unwrap().into()).or_default() += 1;
            }
            std::future::ready(request)
        };
        let app = Router::new()
            .route_service("/pay.Payments/{method}", PaymentsServer::new(Till))
            .fallback(async |body: String| body)
            .layer(map_request(count))
            .layer(IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant()));
        let backend = keel_examples::serve(app).await.unwrap();

        let directory = TempDir::new().unwrap();
        let write = |name, text: String| std::fs::write(directory.path().join(name), text).unwrap();
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        write("certificate.pem", identity.cert.pem());
        write("key.pem", identity.signing_key.serialize_pem());
        let [http1, http2, tls] = free_addresses();
        let values = [
            ("@BACKEND@", backend.trim_start_matches("http://").to_owned()),
            ("@IDLE@", format!("{}ms", idle.as_millis())),
            ("@HTTP1@", http1.to_string()),
            ("@HTTP2@", http2.to_string()),
            ("@TLS@", tls.to_string()),
        ];
        let template = include_str!("nginx.conf").to_owned();
        write(
            "nginx.conf",
            values.iter().fold(template, |text, (name, value)| text.replace(name, value)),
        );

        let mut nginx = Command::new("nginx");
        nginx.arg("-p").arg(directory.path()).args(["-e", "error.log", "-c", "nginx.conf"]);
        let process = nginx.spawn().expect("nginx is on PATH");
        let nginx = Self {
            http1: format!("http://{http1}"),
            http2: format!("http://{http2}"),
            tls: format!("https://{tls}"),
            certificate: identity.cert.der().clone(),
            runs,
            process,
            _directory: directory,
        };
        wait_until("nginx listens", || std::net::TcpStream::connect(tls).is_ok()).await;
        nginx
    }

    pub fn reload(&self) {
        self.signal("HUP");
    }

    /// Returns and resets the execution count of each write.
    pub fn take_runs(&self) -> HashMap<String, u32> {
        std::mem::take(&mut self.runs.lock().unwrap())
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        self.signal("TERM");
        self.process.wait().unwrap();
    }
}

/// Selects ports below the ephemeral range, so that no outgoing connection takes one first.
fn free_addresses() -> [SocketAddr; 3] {
    let bind = || TcpListener::bind(("127.0.0.1", rand::random_range(20_000..30_000))).ok();
    let listeners = [(); 3].map(|()| std::iter::repeat_with(bind).flatten().next().unwrap());
    listeners.map(|listener| listener.local_addr().unwrap())
}
