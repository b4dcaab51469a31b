//! The one rule by which settings combine, whether they come from code, a file or a live update.
//!
//! An explicit field replaces the earlier value, and any other field leaves it unchanged. Sections
//! and routes merge field by field, and lists merge as sets.

use std::fmt;
use std::time::Duration;

use crate::breaker::Window;

pub trait Merge: Sized {
    /// `is_explicit` says whether the field that holds `other` was set. Sections ignore it, since
    /// they track their own fields.
    fn merge_from(&mut self, other: Self, is_explicit: bool) {
        if is_explicit {
            *self = other;
        }
    }
}

/// A struct that `settings!` declares.
pub trait FieldNames {
    const FIELD_NAMES: &[&str];
}

/// The fields of `S` that a setter or a file has set, even to their defaults. It takes no part in
/// comparisons of settings.
#[derive(Clone)]
pub struct ExplicitFields<S> {
    /// One bit for each of `S::FIELD_NAMES`.
    explicit_mask: u64,
    /// The explicit fields that came from the `defaults` section of a dependencies file.
    inherited_mask: u64,
    /// The values that `S` was created with. A public field that differs has been assigned to.
    pub get_defaults: fn() -> S,
}

impl<S: FieldNames> ExplicitFields<S> {
    pub fn new(get_defaults: fn() -> S) -> Self {
        Self { explicit_mask: 0, inherited_mask: 0, get_defaults }
    }

    pub fn insert(&mut self, field: &str) {
        self.explicit_mask |= Self::get_bit(field);
        self.inherited_mask &= !Self::get_bit(field);
    }

    pub fn insert_all(&mut self, other: &Self) {
        self.explicit_mask |= other.explicit_mask;
        self.inherited_mask &= !other.explicit_mask;
        self.inherited_mask |= other.inherited_mask;
    }

    pub fn contains(&self, field: &str) -> bool {
        self.explicit_mask & Self::get_bit(field) != 0
    }

    pub fn is_inherited(&self, field: &str) -> bool {
        self.inherited_mask & Self::get_bit(field) != 0
    }

    #[cfg(feature = "serde")]
    pub fn mark_all_inherited(&mut self) {
        self.inherited_mask = self.explicit_mask;
    }

    fn get_bit(field: &str) -> u64 {
        let index = S::FIELD_NAMES.iter().position(|&name| name == field);
        1 << index.expect("`field` is one of `FIELD_NAMES`")
    }
}

impl<S> PartialEq for ExplicitFields<S> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<S: FieldNames> fmt::Debug for ExplicitFields<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(S::FIELD_NAMES.iter().filter(|name| self.contains(name))).finish()
    }
}

impl Merge for bool {}
impl Merge for u32 {}
impl Merge for usize {}
impl Merge for f64 {}
impl Merge for Duration {}
impl Merge for String {}
impl Merge for Window {}

impl Merge for Vec<u16> {
    fn merge_from(&mut self, other: Self, _: bool) {
        for item in other {
            if !self.contains(&item) {
                self.push(item);
            }
        }
    }
}

impl<T: Merge> Merge for Option<T> {
    fn merge_from(&mut self, other: Self, is_explicit: bool) {
        match (self, other) {
            (Some(current), Some(other)) => current.merge_from(other, is_explicit),
            (current, other) if is_explicit => *current = other,
            _ => {}
        }
    }
}
