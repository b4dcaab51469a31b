//! One route of a backend, with switchable fault injection.

use std::sync::Mutex;
use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

const WORKERS: usize = 4;
const WORK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Healthy,
    Failing,
    /// Its capacity is half of the offered load.
    Overloaded,
    Hung,
}

pub struct Route {
    condition: Mutex<Condition>,
    workers: Semaphore,
}

impl Route {
    pub fn new() -> Self {
        Self { condition: Mutex::new(Condition::Healthy), workers: Semaphore::new(WORKERS) }
    }

    pub fn condition(&self) -> Condition {
        *self.condition.lock().unwrap()
    }

    pub fn set(&self, condition: Condition) {
        *self.condition.lock().unwrap() = condition;
    }

    pub async fn answer(&self) -> StatusCode {
        let work = match self.condition() {
            Condition::Healthy => WORK,
            Condition::Failing => return StatusCode::BAD_GATEWAY,
            Condition::Overloaded => WORK * 4,
            Condition::Hung => std::future::pending().await,
        };
        let _worker = self.workers.acquire().await;
        tokio::time::sleep(work).await;
        StatusCode::OK
    }
}
