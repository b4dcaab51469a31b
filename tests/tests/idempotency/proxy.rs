//! A TCP proxy that injects faults between a store and its server.

use std::sync::Arc;

use keel_tests::loopback::listen;
use tokio::io::{AsyncReadExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Connections from before and during the fault never carry another byte, and are never closed.
    Blackhole,
    Disconnect,
    /// The address has moved. An older connection gets no responses, and is closed when it next sends.
    Moved,
}

pub struct FaultProxy {
    pub url: String,
    server: Arc<watch::Sender<u16>>,
    fault: watch::Sender<Option<Fault>>,
}

impl FaultProxy {
    /// `url` names the server, on loopback.
    pub async fn start(url: &str) -> Self {
        let port = url.split("127.0.0.1:").nth(1).unwrap().split('/').next().unwrap();
        let server = Arc::new(watch::Sender::new(port.parse().unwrap()));
        let fault = watch::Sender::new(None);
        let target = server.clone();
        let faults = fault.subscribe();
        let origin = listen(move |mut client| {
            let port = *target.borrow();
            let mut faults = faults.clone();
            async move {
                let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                server.set_nodelay(true)?;
                let fault = tokio::select! {
                    biased;
                    Ok(fault) = faults.wait_for(Option::is_some) => *fault,
                    _ = copy_bidirectional(&mut client, &mut server) => None,
                };
                if fault == Some(Fault::Blackhole) {
                    std::future::pending::<()>().await;
                }
                if fault == Some(Fault::Moved) {
                    client.read_u8().await?;
                }
                std::io::Result::Ok(())
            }
        });
        let url = url.replace(&format!("127.0.0.1:{port}"), &origin.await["http://".len()..]);
        Self { url, server, fault }
    }

    pub fn set_fault(&self, fault: Option<Fault>) {
        self.fault.send_replace(fault);
    }

    /// Only new connections use `port`.
    pub fn set_target_port(&self, port: u16) {
        self.server.send_replace(port);
    }
}
