//! A backend whose behaviour is selected by a request extension.

use std::time::Duration;
use std::{future, panic};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use tokio::task::yield_now;

use crate::failure::Failure;

#[derive(Clone, Copy, Debug)]
pub enum Behaviour {
    RespondImmediately,
    Respond,
    RespondSlowly,
    Stream,
    StreamThenHang,
    Unavailable,
    Fail,
    Hang,
    PanicInCall,
    PanicInPoll,
}

/// Each behaviour, and its weight per 1,000 calls.
pub const BEHAVIOUR_WEIGHTS: [(Behaviour, u32); 10] = [
    (Behaviour::RespondImmediately, 250),
    (Behaviour::Respond, 540),
    (Behaviour::RespondSlowly, 20),
    (Behaviour::Stream, 100),
    (Behaviour::StreamThenHang, 5),
    (Behaviour::Unavailable, 35),
    (Behaviour::Fail, 35),
    (Behaviour::Hang, 5),
    (Behaviour::PanicInCall, 5),
    (Behaviour::PanicInPoll, 5),
];

/// The payload of an injected panic. Any other panic is a bug.
pub struct InjectedPanic;

pub fn respond(
    request: Request<Body>,
) -> impl Future<Output = Result<Response<Body>, Failure>> + use<> {
    let behaviour = *request.extensions().get().expect("each attempt keeps its extensions");
    if let Behaviour::PanicInCall = behaviour {
        panic_without_hook();
    }
    async move {
        if !matches!(behaviour, Behaviour::RespondImmediately) {
            yield_now().await;
        }
        let frames = || stream::repeat(Ok::<_, Failure>(Bytes::from_static(b"frame"))).take(2);
        let mut response = Response::default();
        match behaviour {
            Behaviour::RespondImmediately | Behaviour::Respond => {}
            Behaviour::RespondSlowly => tokio::time::sleep(Duration::from_millis(2)).await,
            Behaviour::Stream => *response.body_mut() = Body::from_stream(frames()),
            Behaviour::StreamThenHang => {
                *response.body_mut() = Body::from_stream(frames().chain(stream::pending()));
            }
            Behaviour::Unavailable => *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE,
            Behaviour::Fail => return Err(Failure::Backend),
            Behaviour::Hang => future::pending().await,
            Behaviour::PanicInCall | Behaviour::PanicInPoll => panic_without_hook(),
        }
        Ok(response)
    }
}

/// Unwinds without the panic hook, which would print each one.
fn panic_without_hook() -> ! {
    panic::resume_unwind(Box::new(InjectedPanic))
}
