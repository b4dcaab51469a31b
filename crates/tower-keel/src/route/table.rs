//! A state for each route of one origin.

use std::iter;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

use super::Route;
use super::budget::Allowance;
use super::identifier::MAX_NAME_LENGTH;
use super::tree::{MAX_NODES, ReservedState, Segment, Tree};
use crate::time::Moment;

/// A path segment that takes more values than this is an identifier.
const MAX_SEGMENT_VALUES: usize = 64;
/// Later segments of a path do not distinguish routes.
const MAX_DEPTH: usize = 8;
const OVERFLOW_NAME: &str = "{*rest}";

/// It allocates nothing until a route is inserted.
#[derive(Debug)]
pub(crate) struct RouteTable<T> {
    /// The state of [`Route::ALL`], which needs no lookup.
    default_route: OnceLock<ReservedState<T>>,
    /// Separate from `paths`, so that arbitrary paths cannot fill the tree of a router's routes.
    named: RwLock<Tree<T>>,
    paths: RwLock<Tree<T>>,
    /// Shared by the routes that a full tree or budget rejects.
    overflow: OnceLock<Arc<T>>,
}

impl<T> RouteTable<T> {
    pub(crate) fn new() -> Self {
        Self {
            default_route: OnceLock::new(),
            named: RwLock::new(Tree::new(MAX_NODES)),
            paths: RwLock::new(Tree::new(MAX_SEGMENT_VALUES)),
            overflow: OnceLock::new(),
        }
    }

    /// The state of `route`. If it has none, `new_state` creates one from the route's name.
    #[inline]
    pub(crate) fn get(
        &self,
        route: &Route<'_>,
        now: Moment,
        new_state: impl Fn(String) -> T,
    ) -> Arc<T> {
        self.find_state(route, now)
            .unwrap_or_else(|| self.insert_state(route, now, None, new_state))
    }

    /// The state of a known route, which is marked as used at `now`. It does not allocate.
    #[inline]
    pub(crate) fn find_state(&self, route: &Route<'_>, now: Moment) -> Option<Arc<T>> {
        match route {
            Route::Path { method, path } => {
                self.paths.read().find_state(truncate_name(method), split_path(path), now)
            }
            _ if *route == Route::ALL => self.default_route.get().map(|route| route.state.clone()),
            Route::Named { method, name } => {
                let segments = iter::once(truncate_name(name));
                self.named.read().find_state(truncate_name(method), segments, now)
            }
        }
    }

    /// Adds a route that [`find_state`](Self::find_state) has not found. Returns the overflow
    /// state if the tree is full, or if the route exceeds `allowance`.
    #[cold]
    pub(crate) fn insert_state(
        &self,
        route: &Route<'_>,
        now: Moment,
        allowance: Option<Allowance<'_>>,
        new_state: impl Fn(String) -> T,
    ) -> Arc<T> {
        let mut pruned = Vec::new();
        let state = match route {
            Route::Path { method, path } => {
                let segments = iter::once(truncate_name(method)).chain(split_path(path));
                let mut tree = self.paths.write();
                tree.insert_state(segments, now, allowance, format_path, &new_state, &mut pruned)
            }
            _ if *route == Route::ALL => ReservedState::new("all".into(), allowance, &new_state)
                .map(|route| self.default_route.get_or_init(|| route).state.clone()),
            Route::Named { method, name } => {
                let segments = [truncate_name(method), truncate_name(name)].into_iter();
                let mut tree = self.named.write();
                tree.insert_state(segments, now, allowance, format_name, &new_state, &mut pruned)
            }
        };
        state.unwrap_or_else(|| {
            self.overflow.get_or_init(|| Arc::new(new_state(OVERFLOW_NAME.into()))).clone()
        })
    }

    /// Removes the routes that have no call in flight, and were used only once or not recently.
    pub(crate) fn prune_idle_routes(&self, now: Moment) {
        let mut pruned = Vec::new();
        for tree in [&self.named, &self.paths] {
            tree.write().prune_idle_routes(now, &mut pruned);
        }
    }

    /// Visits each route with no lock held.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&T)) {
        for state in self.collect_states() {
            visit(&state);
        }
    }

    pub(crate) fn any(&self, predicate: impl Fn(&T) -> bool) -> bool {
        self.collect_states().iter().any(|state| predicate(state))
    }

    fn collect_states(&self) -> Vec<Arc<T>> {
        let mut states = Vec::new();
        states.extend(self.default_route.get().map(|route| route.state.clone()));
        for tree in [&self.named, &self.paths] {
            tree.read().collect_states(&mut states);
        }
        states.extend(self.overflow.get().cloned());
        states
    }
}

#[inline]
fn truncate_name(name: &str) -> Segment<'_> {
    let text = &name.as_bytes()[..name.floor_char_boundary(MAX_NAME_LENGTH)];
    Segment { text, is_in_path: false }
}

#[inline]
fn split_path(path: &str) -> impl Iterator<Item = Segment<'_>> {
    let texts = path.as_bytes().split(|&byte| byte == b'/').filter(|text| !text.is_empty());
    texts.take(MAX_DEPTH).map(|text| Segment { text, is_in_path: true })
}

/// `parts` holds the method, which may be empty, and the name.
fn format_name(parts: &[&[u8]]) -> String {
    String::from_utf8_lossy(&parts.join(&b' ')).trim_start().into()
}

/// `parts` holds the method and the segments of the path.
fn format_path(parts: &[&[u8]]) -> String {
    String::from_utf8_lossy(&[parts[0], b" /", &parts[1..].join(&b'/')].concat()).into()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::route::RouteBudget;

    fn get_state(table: &RouteTable<String>, path: &str) -> Arc<String> {
        table.get(&Route::Path { method: "GET", path }, Moment::now(), |name| name)
    }

    /// A different word for each number, with no digit in it.
    fn encode_word(number: usize) -> String {
        number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'a')).collect()
    }

    #[test]
    fn identifiers_by_text() {
        let table = RouteTable::new();
        for (path, name) in [
            ("/v2/users/81723/feed", "GET /v2/users/{id}/feed"),
            ("//v2/users/550e8400-e29b-41d4-a716-446655440000/feed/", "GET /v2/users/{id}/feed"),
            ("/shop.v1.Payments/Charge", "GET /shop.v1.Payments/Charge"),
            ("/", "GET /"),
        ] {
            assert_eq!(*get_state(&table, path), name);
        }
    }

    #[test]
    fn identifiers_by_cardinality() {
        let table = RouteTable::new();
        for index in 0..1000 {
            let name = get_state(&table, &format!("/users/{}/feed", encode_word(index)));
            assert_eq!(*name == "GET /users/{id}/feed", index >= MAX_SEGMENT_VALUES);
        }
        assert_eq!(table.collect_states().len(), 1);
    }

    #[test]
    fn scan_keeps_active_and_new_routes() {
        let table = RouteTable::new();
        get_state(&table, "/work");
        let active = Arc::downgrade(&get_state(&table, "/work"));
        for index in 0..50_000 {
            // Twice, and at several depths, so that they count as routes in use.
            let path = [index % 40, index / 40 % 60, index].map(encode_word).join("/");
            for path in [&path, &path, &encode_word(index)] {
                get_state(&table, path);
            }
            if index < 1000 {
                get_state(&table, "/late");
            }
        }
        assert_eq!(active.as_ptr(), Arc::as_ptr(&get_state(&table, "/work")));
        assert_eq!(*get_state(&table, "/late"), "GET /late");
        assert!(table.collect_states().len() <= MAX_NODES + 1);
    }

    #[test]
    fn frequent_route_after_scan() {
        let table = RouteTable::new();
        for index in 0..2000 {
            get_state(&table, &encode_word(index));
            if index > 1000 {
                get_state(&table, "/late");
            }
        }
        assert_eq!(*get_state(&table, "/late"), "GET /late");
    }

    #[test]
    fn pruning_keeps_reused_and_in_flight_routes() {
        let table = RouteTable::new();
        for path in ["/once", "/twice", "/twice"] {
            get_state(&table, path);
        }
        let _in_flight = get_state(&table, "/slow/call");
        table.prune_idle_routes(Moment::now());
        assert!(table.any(|name| name == "GET /twice"));
        assert_eq!(table.collect_states().len(), 2);

        table.prune_idle_routes(Moment::now() + Duration::from_secs(601));
        assert_eq!(table.collect_states(), [Arc::new("GET /slow/call".to_owned())]);
    }

    #[test]
    fn dropped_table_returns_budget() {
        let budget = Arc::new(RouteBudget::new());
        let allowance = Allowance { budget: &budget, max_bytes: 15_000, state_bytes: 10_000 };
        let insert_route = |table: &RouteTable<String>| {
            let route = Route::Path { method: "GET", path: "/a" };
            table.insert_state(&route, Moment::now(), Some(allowance), |name| name)
        };
        let first = RouteTable::new();
        let second = RouteTable::new();
        assert_eq!(*insert_route(&first), "GET /a");
        assert_eq!(*insert_route(&second), OVERFLOW_NAME);
        drop(first);
        assert_eq!(*insert_route(&second), "GET /a");
    }
}
