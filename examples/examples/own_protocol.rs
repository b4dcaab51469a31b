//! Gives the layers the rules of a small protocol: a key-value store whose failures are replies,
//! and whose commands carry their own timeout.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tower::{Layer, ServiceExt, service_fn};
use tower_keel::context::Link;
use tower_keel::gate::{Ending, Gate, GateRules, Permit};
use tower_keel::retry::{Assessment, Resend, RetryRules};
use tower_keel::timeout::{Terms, TimeoutRules, Watch};
use tower_keel::{BoxError, CircuitBreakerLayer, Error, RetryLayer, TimeoutLayer, Verdict};

#[derive(Clone, Debug)]
struct Command {
    verb: &'static str,
    /// The store drops a command that it cannot finish in this time.
    time_left: Option<Duration>,
}

#[derive(Debug)]
enum Reply {
    Done,
    /// The store is starting, and has not executed the command.
    Loading,
    /// The store failed, perhaps after it had applied the command.
    Failed,
}

impl Reply {
    /// Retry and the breaker both use this classification.
    fn verdict(&self) -> Verdict {
        match self {
            Self::Done => Verdict::Success,
            Self::Loading => Verdict::THROTTLED.after(Duration::from_millis(20)).not_run(),
            Self::Failed => Verdict::TRANSIENT,
        }
    }
}

#[derive(Clone)]
struct StoreRules;

impl RetryRules<Command, Reply> for StoreRules {
    type Saved = Command;

    fn save(&self, command: &mut Command) -> Command {
        command.clone()
    }

    fn replay(&self, saved: &mut Command, _: Resend) -> Option<Command> {
        Some(saved.clone())
    }

    fn is_repeatable(&self, command: &Command) -> bool {
        command.verb == "GET"
    }

    fn is_unsent(&self, _: &Command, _: &Error) -> bool {
        false
    }

    fn assess_error(&self, _: &Command, _: &Error) -> Assessment {
        Assessment::new(Verdict::TRANSIENT)
    }

    fn assess(&self, _: &Command, reply: &Reply) -> Assessment {
        Assessment::new(reply.verdict())
    }
}

impl<G: Gate> GateRules<G, Command, Reply> for StoreRules {
    type Call = Permit<G>;
    type Response = Reply;

    fn begin(&self, _: &mut Command, permit: Permit<G>) -> Permit<G> {
        permit
    }

    fn respond(mut permit: Permit<G>, reply: Reply, link: &Link) -> Reply {
        permit.judge(Ending::Answered(reply.verdict()), Some(link));
        reply
    }

    fn fail(mut permit: Permit<G>, error: &Error, link: &Link) {
        permit.judge(Ending::of(error, |_| Verdict::TRANSIENT), Some(link));
    }
}

impl TimeoutRules<Command, Reply> for StoreRules {
    type Response = Reply;

    fn advertise(&self, command: &mut Command, _: &Terms, left: Duration) {
        command.time_left = Some(left);
    }

    fn respond(reply: Reply, _: Watch) -> Reply {
        reply
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let commands = Arc::new(AtomicU32::new(0));
    let store = service_fn(move |command: Command| {
        let reply = match commands.fetch_add(1, Relaxed) {
            0 => Reply::Loading,
            2 | 3 => Reply::Failed,
            _ => Reply::Done,
        };
        println!("  the store got {command:?}, and replied {reply:?}");
        async { Ok::<_, Infallible>(reply) }
    });

    let breaker = CircuitBreakerLayer::new(StoreRules);
    let limit = TimeoutLayer::new(StoreRules, Duration::from_secs(1));
    let client = (RetryLayer::new(StoreRules), &breaker, limit).layer(store);

    for verb in ["INCR", "INCR", "GET"] {
        println!("{verb}: {:?}", client.clone().oneshot(Command { verb, time_left: None }).await?);
    }
    println!("the breaker counted {} failures", breaker.handle().counts().failed);
    Ok(())
}
