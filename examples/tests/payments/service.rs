//! The example's HTTP and command-line interfaces.

use std::time::Duration;

use serde_json::json;
use tokio::process::Command;

use crate::replica::*;
use crate::servers::{free_port, wait_until};

const LEASE: Duration = Duration::from_secs(5);

#[tokio::test]
async fn one_charge_per_caller_and_key() {
    let (sqlite, _directory) = create_sqlite_url();
    for store in ["memory", &sqlite] {
        let replica = Replica::start(store, LEASE).await;
        let first_caller = Caller::new();
        let second_caller = Caller::new();
        let order = |caller: &Caller| caller.create_order(replica.port, 120, Duration::ZERO);
        for (caller, id, repeat) in
            [(&first_caller, 1, false), (&first_caller, 1, true), (&second_caller, 2, false)]
        {
            let response = caller.send(order(caller)).await;
            assert_eq!((response.status().as_u16(), is_replayed(&response)), (201, repeat));
            assert_eq!(response.headers()["location"], format!("/charges/{id}"));
            assert_eq!(*response.body(), json!({"id": id, "amount": 120}));
        }
        for (missing, status) in [("idempotency-key", 400), ("authorization", 401)] {
            let mut request = order(&first_caller);
            request.headers_mut().remove(missing);
            assert_eq!(first_caller.send(request).await.status(), status);
        }
        assert_eq!(first_caller.get_charge_ids(replica.port).await, [(120, 1)].into());
    }
}

#[tokio::test]
async fn shutdown_drains_detached_handler() {
    let (store, _directory) = create_sqlite_url();
    let caller = Caller::new();
    let mut replica = Replica::start(&store, LEASE).await;
    let port = replica.port;
    let create_order = |number| caller.create_order(port, number, Duration::from_secs(2));
    // One duplicate gets 409, and the other's connection is then closed. On SQLite the duplicate may
    // instead wait for the other's transaction, and the loop retries with the next order.
    let mut number = 0;
    loop {
        number += 1;
        let first = tokio::select! {
            response = caller.send(create_order(number)) => response,
            response = caller.send(create_order(number)) => response,
        };
        if first.status() == 409 {
            break;
        }
        assert!(first.status() == 201 && number < 20, "{first:?}");
    }
    let order = || create_order(number);

    let signal = format!("kill -TERM {}", replica.process.id().unwrap());
    assert!(Command::new("sh").args(["-c", &signal]).status().await.unwrap().success());
    assert!(replica.process.wait().await.unwrap().success());
    replica.restart().await;
    wait_until("a new connection is made", async || caller.http.request(order()).await.is_ok())
        .await;
    assert_eq!(caller.get_charge_ids(port).await.len() as u64, number);
    assert!(is_replayed(&caller.send(order()).await));
}

#[tokio::test]
async fn invalid_arguments_report_cause() {
    let unreachable_url = format!("postgres://keel:secret@127.0.0.1:{}/keel", free_port());
    let cases = [
        ("--store", "mysql://db", "--store must be"),
        ("--store", "sqlite:///absent/directory/db", "/absent/directory/db"),
        ("--store", &unreachable_url, "refused"),
        ("--lease", "0s", "`lease`"),
    ];
    for (flag, value, cause) in cases {
        let output = Command::new(find_binary()).args([flag, value]).output().await.unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(cause), "{message}");
        assert!(!message.contains("secret"), "{message}");
    }
}
