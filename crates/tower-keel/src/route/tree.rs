//! A trie of route segments, with a bounded number of nodes.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::budget::{Allowance, Reservation};
use super::candidates::Candidates;
use super::identifier::is_identifier;
use crate::random::FastHasher;
use crate::time::{AtomicMoment, Moment};

pub(super) const MAX_NODES: usize = 2048;
/// The minimum time between two prunings of a full tree or budget.
pub(super) const PRUNE_INTERVAL: Duration = Duration::from_secs(1);
/// A route with no call for this long may be pruned.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// A node's last use is written at most this often, so that calls on many cores do not contend.
const TOUCH_INTERVAL: Duration = Duration::from_secs(1);
/// The most hash table buckets for each entry, which a table with one entry has.
const MAX_BUCKETS_PER_CHILD: usize = 4;

/// One level of a route: its method, its name, or a segment of its path.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segment<'a> {
    pub(super) text: &'a [u8],
    /// Only a segment of a path can be recognized as an identifier by its text.
    pub(super) is_in_path: bool,
}

#[derive(Debug)]
pub(super) struct Tree<T> {
    root: Node<T>,
    /// A segment that takes more values than this is an identifier.
    max_values: usize,
    node_count: usize,
    next_prune_at: Moment,
    hasher: FastHasher,
}

/// A route's state and the bytes that are reserved for it.
#[derive(Debug)]
pub(super) struct ReservedState<T> {
    pub(super) state: Arc<T>,
    _reservation: Reservation,
}

#[derive(Debug)]
struct Node<T> {
    route: Option<ReservedState<T>>,
    children: HashMap<Box<[u8]>, Self>,
    identifier_child: Option<Box<Self>>,
    /// `PAST` until the second use, so that routes that were used once are idle.
    last_reused_at: AtomicMoment,
    /// Present once the next segment has taken too many values.
    candidates: Option<Box<Candidates>>,
    _reservation: Reservation,
}

/// The states that pruning has removed. Dropping one can call a listener, which may read the table,
/// so they must outlive its lock.
pub(super) type PrunedStates<T> = Vec<ReservedState<T>>;

impl Segment<'_> {
    #[inline]
    fn is_identifier(self) -> bool {
        self.is_in_path && is_identifier(self.text)
    }
}

impl<T> ReservedState<T> {
    /// `None` if the state would exceed the budget.
    pub(super) fn new(
        name: String,
        allowance: Option<Allowance<'_>>,
        new_state: impl FnOnce(String) -> T,
    ) -> Option<Self> {
        let reservation = Reservation::for_state(allowance, &name)?;
        Some(Self { state: Arc::new(new_state(name)), _reservation: reservation })
    }
}

impl<T> Tree<T> {
    pub(super) fn new(max_values: usize) -> Self {
        Self {
            root: Node::new(Reservation::default()),
            max_values,
            node_count: 0,
            next_prune_at: Moment::PAST,
            hasher: FastHasher::new(),
        }
    }

    #[inline]
    pub(super) fn find_state<'a>(
        &self,
        method: Segment<'a>,
        segments: impl Iterator<Item = Segment<'a>>,
        now: Moment,
    ) -> Option<Arc<T>> {
        let mut node = self.find_child(&self.root, method, now)?;
        for segment in segments {
            node = self.find_child(node, segment, now)?;
        }
        node.route.as_ref().map(|route| route.state.clone())
    }

    /// `None` if `segment` needs a new node.
    #[inline]
    fn find_child<'n>(
        &self,
        parent: &'n Node<T>,
        segment: Segment<'_>,
        now: Moment,
    ) -> Option<&'n Node<T>> {
        // No key of `children` is an identifier, so a known segment needs no classification.
        let child = match parent.children.get(segment.text) {
            Some(child) => child,
            None if segment.is_identifier() => parent.identifier_child.as_deref()?,
            None => {
                let candidates = parent.candidates.as_ref()?;
                if candidates.record_vote(self.hasher.hash_one(segment.text)) {
                    return None;
                }
                parent.identifier_child.as_deref()?
            }
        };
        if child.last_reused_at.get() + TOUCH_INTERVAL <= now {
            child.last_reused_at.set(now);
        }
        Some(child)
    }

    /// `None` if the tree or the budget is full. `format_name` is given the text of each segment.
    pub(super) fn insert_state<'a>(
        &mut self,
        segments: impl Iterator<Item = Segment<'a>>,
        now: Moment,
        allowance: Option<Allowance<'_>>,
        format_name: impl FnOnce(&[&[u8]]) -> String,
        new_state: impl FnOnce(String) -> T,
        pruned: &mut PrunedStates<T>,
    ) -> Option<Arc<T>> {
        if self.node_count >= MAX_NODES && now >= self.next_prune_at {
            self.next_prune_at = now + PRUNE_INTERVAL;
            self.prune_idle_routes(now, pruned);
        }
        let mut node = &mut self.root;
        let mut name_parts = Vec::new();
        for segment in segments {
            let mut is_identifier = segment.is_identifier();
            if !is_identifier && !node.children.contains_key(segment.text) {
                let is_full = node.children.len() >= self.max_values;
                if is_full {
                    node.candidates.get_or_insert_default();
                    self.node_count -= node.prune_descendants(now, pruned);
                }
                let hash = self.hasher.hash_one(segment.text);
                let has_won = node.candidates.as_ref().is_none_or(|votes| votes.take_win(hash));
                is_identifier = !has_won || node.children.len() >= self.max_values;
            }
            let key = if is_identifier { None } else { Some(segment.text) };
            if node.get_child_mut(key).is_none() {
                if self.node_count >= MAX_NODES {
                    return None;
                }
                node.add_child(key, allowance)?;
                self.node_count += 1;
            }
            name_parts.push(key.unwrap_or(b"{id}"));
            node = node.get_child_mut(key)?;
        }
        if node.route.is_none() {
            node.route = ReservedState::new(format_name(&name_parts), allowance, new_state);
        }
        node.route.as_ref().map(|route| route.state.clone())
    }

    pub(super) fn prune_idle_routes(&mut self, now: Moment, pruned: &mut PrunedStates<T>) {
        self.node_count -= self.root.prune_descendants(now, pruned);
    }

    pub(super) fn collect_states(&self, states: &mut Vec<Arc<T>>) {
        self.root.collect_states(states);
    }
}

impl<T> Node<T> {
    /// The most bytes that a node retains, without its key and its state.
    const MAX_BYTES: usize =
        MAX_BUCKETS_PER_CHILD * size_of::<(Box<[u8]>, Self, u8)>() + size_of::<Candidates>();

    fn new(reservation: Reservation) -> Self {
        Self {
            route: None,
            children: HashMap::new(),
            identifier_child: None,
            last_reused_at: AtomicMoment::new(Moment::PAST),
            candidates: None,
            _reservation: reservation,
        }
    }

    /// A `key` of `None` stands for any identifier.
    fn get_child_mut(&mut self, key: Option<&[u8]>) -> Option<&mut Self> {
        match key {
            Some(key) => self.children.get_mut(key),
            None => self.identifier_child.as_deref_mut(),
        }
    }

    /// `None` if the child would exceed the budget.
    fn add_child(&mut self, key: Option<&[u8]>, allowance: Option<Allowance<'_>>) -> Option<()> {
        let bytes = Self::MAX_BYTES + key.map_or(0, <[u8]>::len);
        let child = Self::new(Reservation::for_bytes(allowance, bytes)?);
        if let Some(key) = key {
            self.children.insert(key.into(), child);
        } else {
            self.identifier_child = Some(Box::new(child));
        }
        Some(())
    }

    /// Removes the idle routes below this node, and returns the number of nodes removed.
    fn prune_descendants(&mut self, now: Moment, pruned: &mut PrunedStates<T>) -> usize {
        let mut removed_count = 0;
        let mut prune_child = |child: &mut Self| {
            removed_count += child.prune_descendants(now, pruned);
            let is_idle = now >= child.last_reused_at.get() + IDLE_TIMEOUT;
            // A call in flight holds a clone of its route's state.
            let idle_route =
                child.route.take_if(|route| is_idle && Arc::strong_count(&route.state) == 1);
            pruned.extend(idle_route);
            let is_removable = child.is_empty() && (is_idle || child.candidates.is_none());
            removed_count += usize::from(is_removable);
            is_removable
        };
        self.children.retain(|_, child| !prune_child(child));
        self.children.shrink_to_fit();
        self.identifier_child.take_if(|child| prune_child(child));
        removed_count
    }

    fn is_empty(&self) -> bool {
        self.route.is_none() && self.children.is_empty() && self.identifier_child.is_none()
    }

    fn collect_states(&self, states: &mut Vec<Arc<T>>) {
        states.extend(self.route.as_ref().map(|route| route.state.clone()));
        for child in self.children.values().chain(self.identifier_child.as_deref()) {
            child.collect_states(states);
        }
    }
}
