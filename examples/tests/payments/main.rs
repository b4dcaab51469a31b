//! The payments example as real processes: replicas, crashes and outages.

#![cfg(unix)]

#[path = "../common/mod.rs"]
mod common;
mod crashes;
mod outages;
mod replica;
mod replicas;
mod servers;
mod service;
