//! Reading settings with serde. The fields that a file gives become explicit, for a later merge.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::{
    self, Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor,
    value::MapAccessDeserializer,
};

use super::scalar::{Scalar, parse_integer};
use crate::breaker::Window;

/// A value that a file can change.
pub trait Setting {
    /// The change as the file gives it.
    type Change: DeserializeOwned;

    /// Makes the change.
    fn apply(&mut self, change: Self::Change);
}

/// Deserializes `T`, with the path of the field at fault in any error.
///
/// # Errors
/// Those of the format.
pub fn read<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    serde_path_to_error::deserialize(from).map_err(|error| {
        // Some formats give the path themselves.
        if error.inner().to_string().starts_with(&error.path().to_string()) {
            error.into_inner()
        } else {
            de::Error::custom(error)
        }
    })
}

macro_rules! scalar_settings {
    ($($type:ty),*) => {$(
        impl Setting for $type {
            type Change = Scalar<Self>;

            fn apply(&mut self, change: Scalar<Self>) {
                *self = change.0;
            }
        }
    )*};
}

scalar_settings!(bool, u32, usize, f64, Duration, Window);

impl Setting for String {
    type Change = Self;

    fn apply(&mut self, change: Self) {
        *self = change;
    }
}

impl<T: Setting + Default> Setting for Option<T> {
    type Change = T::Change;

    fn apply(&mut self, change: T::Change) {
        self.get_or_insert_default().apply(change);
    }
}

/// A list, or its items separated by commas, which is all that an environment variable can hold.
#[derive(Debug, serde::Deserialize)]
#[serde(untagged, expecting = "expected a list")]
enum List {
    Items(Vec<Scalar<String>>),
    Joined(Scalar<String>),
}

/// Deserializes a list, with `expected` naming an item in the error message.
pub fn read_list<'de, D: Deserializer<'de>>(
    from: D,
    parse_item: impl Fn(&str) -> Option<u16>,
    expected: &str,
) -> Result<Vec<u16>, D::Error> {
    let entries = match List::deserialize(from)? {
        List::Items(items) => items,
        List::Joined(text) => vec![text],
    };
    let items = entries.iter().flat_map(|entry| entry.0.split(',')).map(str::trim);
    let parse_item = |item| {
        parse_item(item).ok_or_else(|| de::Error::custom(format!("`{item}` is not {expected}")))
    };
    items.filter(|item| !item.is_empty()).map(parse_item).collect()
}

impl<'de> Deserialize<'de> for Window {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Scalar::deserialize(from).map(|Scalar(window)| window)
    }
}

/// HTTP statuses as a file gives them.
#[derive(Debug)]
pub struct Statuses(Vec<u16>);

impl Setting for Vec<u16> {
    type Change = Statuses;

    fn apply(&mut self, change: Statuses) {
        *self = change.0;
    }
}

impl<'de> Deserialize<'de> for Statuses {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        read_list(from, parse_integer, "an HTTP status").map(Self)
    }
}

/// A struct that must be written by name. serde would also read it from a list, by position.
#[derive(Debug)]
pub struct Table<T>(pub T);

/// A map that refuses a repeated name, where serde's own would silently keep the last.
#[derive(Debug)]
pub struct Sections<T>(pub BTreeMap<String, T>);

struct MapOf<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(MapOf::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for MapOf<Table<T>> {
    type Value = Table<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of settings")
    }

    fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<Table<T>, M::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(Table)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Sections<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(MapOf::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for MapOf<Sections<T>> {
    type Value = Sections<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a section for each name")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Sections<T>, M::Error> {
        let mut sections = BTreeMap::new();
        while let Some((name, section)) = map.next_entry::<String, _>()? {
            if sections.insert(name.clone(), section).is_some() {
                return Err(de::Error::custom(format!("`{name}` has two sections")));
            }
        }
        Ok(Sections(sections))
    }
}
