//! The servers that `tests/run` starts, and private ones for tests that stop or reconfigure theirs.

#![allow(dead_code, reason = "each of the two test binaries uses a part")]

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;

const NOBODY: u32 = 65534;

fn require_env(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run this test with tests/run"))
}

pub fn unique_name() -> String {
    format!("t{:016x}", rand::random::<u64>())
}

/// An empty schema on the shared PostgreSQL.
pub async fn postgres_url() -> String {
    let url = require_env("KEEL_POSTGRES_URL");
    let schema = unique_name();
    let mut connection = PgConnection::connect(&url).await.unwrap();
    let create = AssertSqlSafe(format!("CREATE SCHEMA {schema}"));
    sqlx::raw_sql(create).execute(&mut connection).await.unwrap();
    format!("{url}?options[search_path]={schema}")
}

pub fn redis_url() -> String {
    require_env("KEEL_REDIS_URL")
}

/// A port below the ephemeral range, so it is still free when its server restarts.
pub fn free_port() -> u16 {
    static PORT_COUNTER: AtomicU32 = AtomicU32::new(0);
    let next = || {
        20_000 + (std::process::id() * 97 + PORT_COUNTER.fetch_add(1, Ordering::Relaxed)) % 10_000
    };
    let ports = std::iter::repeat_with(|| next() as u16);
    ports.take(10_000).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// Polls `condition` until it is true. Panics after 60 s.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let result = tokio::time::timeout(Duration::from_secs(60), polling).await;
    result.unwrap_or_else(|_| panic!("timed out after 60 s waiting until {description}"));
}

/// A server that is private to one test, stopped when it is dropped.
pub struct Server {
    pub url: String,
    pub port: u16,
    start: Command,
    /// Without one, the process is killed.
    stop: Option<Command>,
    process: Option<Child>,
    _directory: TempDir,
}

impl Server {
    pub async fn redis(options: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let port = free_port();
        let mut start = Command::new(require_env("KEEL_REDIS_SERVER"));
        start.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
        start.args(options.split_whitespace()).current_dir(&directory);
        let url = format!("redis://127.0.0.1:{port}");
        Self { url, port, start, stop: None, process: None, _directory: directory }.started().await
    }

    pub async fn postgres() -> Self {
        require_env("KEEL_POSTGRES_URL");
        let directory = TempDir::new().unwrap();
        let port = free_port();
        let password = unique_name();
        let command = prepare_directory(&directory, &[("password", &password)]);
        let init =
            "initdb -D data -U keel --pwfile=password -A scram-sha-256 --no-locale -E UTF8 -N";
        assert!(command(init).status().expect("initdb is on PATH").success());
        let (start, stop) = create_postgres_commands(command, port);
        let url = format!("postgres://keel:{password}@127.0.0.1:{port}/postgres");
        Self { url, port, start, stop, process: None, _directory: directory }.started().await
    }

    /// PgBouncer in front of a new database on the shared PostgreSQL, with two sessions to share.
    pub async fn pgbouncer(pool_mode: &str) -> Self {
        let url = require_env("KEEL_POSTGRES_URL");
        let database = unique_name();
        let create = AssertSqlSafe(format!("CREATE DATABASE {database}"));
        sqlx::raw_sql(create)
            .execute(&mut PgConnection::connect(&url).await.unwrap())
            .await
            .unwrap();
        let (login, address) = url.strip_suffix("/postgres").unwrap().split_once('@').unwrap();
        let [password, server_port] = [login, address].map(|part| part.rsplit(':').next().unwrap());
        let directory = TempDir::new().unwrap();
        let port = free_port();
        let settings = format!(
            "[databases]\n{database} = host=127.0.0.1 port={server_port}\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = scram-sha-256\nauth_file = users\npool_mode = {pool_mode}\n\
             default_pool_size = 2\nserver_round_robin = 1\nignore_startup_parameters = extra_float_digits\n"
        );
        let users = format!("\"keel\" \"{password}\"\n");
        let start = prepare_directory(&directory, &[("ini", &settings), ("users", &users)])(
            "pgbouncer ini",
        );
        let url = format!("{login}@127.0.0.1:{port}/{database}");
        Self { url, port, start, stop: None, process: None, _directory: directory }.started().await
    }

    /// A standby of this PostgreSQL, which has caught up with it.
    pub async fn standby(&self) -> Self {
        let directory = TempDir::new().unwrap();
        let port = free_port();
        let command = prepare_directory(&directory, &[]);
        let copy = format!("pg_basebackup -D data -R -N -c fast -d {}", self.url);
        assert!(command(&copy).status().unwrap().success());
        let url = self.url.replace(&format!(":{}/", self.port), &format!(":{port}/"));
        let (start, stop) = create_postgres_commands(command, port);
        Self { url, port, start, stop, process: None, _directory: directory }.started().await
    }

    async fn started(mut self) -> Self {
        self.start().await;
        self
    }

    pub async fn start(&mut self) {
        let process = self.start.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let process = self.process.insert(process);
        wait_until("the server accepts connections", async || {
            assert_eq!(process.try_wait().unwrap(), None, "{:?} exited", self.start);
            if self.url.starts_with("postgres") {
                PgConnection::connect(&self.url).await.is_ok()
            } else {
                TcpStream::connect(("127.0.0.1", self.port)).is_ok()
            }
        })
        .await;
    }

    /// Stops it as a crash would.
    pub fn stop(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        if !self
            .stop
            .as_mut()
            .is_some_and(|stop| stop.status().is_ok_and(|status| status.success()))
        {
            process.kill().unwrap();
        }
        process.wait().unwrap();
    }
}

/// Writes `files`, and returns a factory of commands that run in `directory` as a non-root user.
/// PostgreSQL and PgBouncer refuse to run as root.
fn prepare_directory(
    directory: &TempDir,
    files: &[(&str, &str)],
) -> impl Fn(&str) -> Command + use<> {
    let directory = directory.path().to_owned();
    let owner = (directory.metadata().unwrap().uid() == 0).then_some(NOBODY);
    chown(&directory, owner, owner).unwrap();
    for (name, text) in files {
        std::fs::write(directory.join(name), text).unwrap();
        chown(directory.join(name), owner, owner).unwrap();
    }
    move |line| {
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&directory).stdout(Stdio::null());
        if let Some(owner) = owner {
            command.uid(owner).gid(owner);
        }
        command
    }
}

fn create_postgres_commands(
    command: impl Fn(&str) -> Command,
    port: u16,
) -> (Command, Option<Command>) {
    let start = format!("postgres -D data -h 127.0.0.1 -p {port} -F --unix_socket_directories=");
    (command(&start), Some(command("pg_ctl stop -D data -m immediate")))
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}
