//! Recognizes the hops of a redirect follower outside our layers.
//!
//! Such a follower makes a new call with no mark of the redirect, so the hop is recognized by its
//! method, origin and path. An unrelated call that matches gets the same restrictions.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::random::FastHasher;
use crate::time::Moment;
use hashbrown::HashMap;
use http::{Method, Uri};
use parking_lot::Mutex;

use super::destination::origin;
use super::redirect::{HopScope, Redirect};

/// A hop normally follows within one poll, but a queue may lie between the follower and our layers.
const TIME_TO_LIVE: Duration = Duration::from_secs(60);
/// One redirect makes this fraction of all paths take a lock.
const SHARD_COUNT: usize = 64;
/// In entries. It bounds the memory that a redirecting server can take.
const SHARD_CAPACITY: usize = 128;

/// The targets of the redirects that were returned to the caller within [`TIME_TO_LIVE`].
#[derive(Debug, Default)]
pub(super) struct RecentRedirects {
    shards: OnceLock<Box<[Shard]>>,
    hasher: FastHasher,
}

#[derive(Debug, Default)]
struct Shard {
    is_occupied: AtomicBool,
    /// By the hash of the target, whose length the server chooses.
    entries: Mutex<HashMap<u64, Entry>>,
}

#[derive(Debug)]
struct Entry {
    scope: HopScope,
    expires_at: Moment,
}

impl RecentRedirects {
    pub(super) fn record(&self, redirect: Redirect) {
        let Redirect { method, uri, mut scope, .. } = redirect;
        if !scope.is_restricted() {
            return;
        }
        scope.first_uri = copy_origin(&scope.first_uri);
        let shards = self.shards.get_or_init(|| (0..SHARD_COUNT).map(|_| <_>::default()).collect());
        let shard = &shards[self.get_shard_index(&method, &uri)];
        let key = self.hash_target(&method, &uri);
        let now = Moment::now();

        let mut entries = shard.entries.lock();
        entries.retain(|_, entry| now <= entry.expires_at);
        if let Some(previous) = entries.remove(&key) {
            scope.restrict(&previous.scope);
        }
        if entries.len() == SHARD_CAPACITY
            && let Some((&oldest, _)) =
                entries.iter().min_by_key(|(key, entry)| (entry.expires_at, **key))
        {
            entries.remove(&oldest);
        }
        entries.insert(key, Entry { scope, expires_at: now + TIME_TO_LIVE });
        shard.is_occupied.store(true, Relaxed);
    }

    /// The scope of the redirect that a request with `method` and `uri` may be following.
    #[inline]
    pub(super) fn find_scope(&self, method: &Method, uri: &Uri) -> Option<HopScope> {
        let shard = self.find_occupied_shard(method, uri)?;
        let key = self.hash_target(method, uri);
        let now = Moment::now();

        let mut entries = shard.entries.lock();
        if entries.values().all(|entry| entry.expires_at < now) {
            entries.clear();
            shard.is_occupied.store(false, Relaxed);
        }
        let entry = entries.get(&key).filter(|entry| now <= entry.expires_at)?;
        Some(entry.scope.clone())
    }

    #[inline]
    fn find_occupied_shard(&self, method: &Method, uri: &Uri) -> Option<&Shard> {
        let shard = &self.shards.get()?[self.get_shard_index(method, uri)];
        shard.is_occupied.load(Relaxed).then_some(shard)
    }

    fn get_shard_index(&self, method: &Method, uri: &Uri) -> usize {
        self.hasher.hash_one((method, uri.path())) as usize % SHARD_COUNT
    }

    fn hash_target(&self, method: &Method, uri: &Uri) -> u64 {
        self.hasher.hash_one((method, uri.path(), origin(uri).map(|origin| origin.to_string())))
    }
}

/// The origin of `uri` in a buffer of bounded size, or `/` if it has none. An overlong host is
/// hashed, so a hop that returns to it counts as one to another origin.
fn copy_origin(uri: &Uri) -> Uri {
    let copy = origin(uri).and_then(|origin| origin.limit_length().to_string().parse().ok());
    copy.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record_write(recent: &RecentRedirects, target: &str, has_left_origin: bool) {
        let first_hop = HopScope::new(Uri::from_static("http://a.test/"));
        let scope = HopScope { follows_write: true, has_left_origin, ..first_hop };
        let uri = target.parse().unwrap();
        recent.record(Redirect { method: Method::GET, uri, keeps_body: false, scope });
    }

    fn find_scope(recent: &RecentRedirects, method: Method, uri: &str) -> Option<HopScope> {
        recent.find_scope(&method, &uri.parse().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn matches_only_target_until_expiry() {
        let recent = RecentRedirects::default();
        record_write(&recent, "http://a.test/done", true);
        record_write(&recent, "http://a.test/done", false);
        let scope = find_scope(&recent, Method::GET, "http://A.test:80/done?id=1").unwrap();
        assert!(scope.follows_write && scope.has_left_origin);
        assert!(find_scope(&recent, Method::POST, "http://a.test/done").is_none());
        assert!(find_scope(&recent, Method::GET, "http://a.test/").is_none());
        assert!(find_scope(&recent, Method::GET, "http://b.test/done").is_none());

        tokio::time::sleep(2 * TIME_TO_LIVE).await;
        assert!(find_scope(&recent, Method::GET, "http://a.test/done").is_none());
        assert!(recent.find_occupied_shard(&Method::GET, &Uri::from_static("/done")).is_none());
    }

    #[test]
    fn retains_only_bounded_origin() {
        let recent = RecentRedirects::default();
        let record_first_uri = |first_uri: String| {
            let first_hop = HopScope::new(first_uri.parse().unwrap());
            let scope = HopScope { follows_write: true, ..first_hop };
            let uri = Uri::from_static("http://b.test/");
            recent.record(Redirect { method: Method::GET, uri, keeps_body: false, scope });
            find_scope(&recent, Method::GET, "http://b.test/").unwrap().first_uri.to_string()
        };
        let long = "a".repeat(10_000);
        assert_eq!(record_first_uri(format!("https://a.test:8443/{long}")), "https://a.test:8443/");
        assert!(record_first_uri(format!("https://{long}.test/")).len() < 100);
    }

    #[test]
    fn one_redirect_locks_one_shard() {
        let recent = RecentRedirects::default();
        record_write(&recent, "http://a.test/done", false);
        let uris = (0..1000).map(|index| format!("http://a.test/{index}").parse().unwrap());
        let locking = uris.filter(|uri| recent.find_occupied_shard(&Method::GET, uri).is_some());
        assert!(locking.count() < 250);
    }

    #[tokio::test(start_paused = true)]
    async fn full_shard_evicts_oldest() {
        let recent = RecentRedirects::default();
        for index in 0..=SHARD_CAPACITY {
            record_write(&recent, &format!("http://host{index}.test/"), true);
            tokio::time::advance(Duration::from_millis(1)).await;
        }
        assert!(find_scope(&recent, Method::GET, "http://host0.test/").is_none());
        assert!(find_scope(&recent, Method::GET, "http://host1.test/").is_some());
    }
}
