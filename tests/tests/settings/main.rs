//! Settings merge by one rule, whether they come from code, a file or a live update.

mod errors;
mod formats;
mod keys;
mod merge;
mod order;
mod reload;
mod seed;
