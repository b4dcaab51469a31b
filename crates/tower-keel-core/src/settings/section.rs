//! Deserializes a settings struct, by merging the value of each key into the defaults.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, Visitor};

use super::Merge;

/// What `settings!` generates for deserialization.
pub trait ReadKey: Clone + Default + Merge + PartialEq {
    /// The fields, and the shorthands that set other fields.
    const KEYS: &[&str];
    /// Builder methods that have no key. They get a more specific error than an unknown key.
    const CODE_ONLY: &[&str];

    /// Returns the defaults with the next value of `map` set under `key`, which is one of `KEYS`.
    fn read_key<'de, M: MapAccess<'de>>(key: &str, map: &mut M) -> Result<Self, M::Error>;
}

/// The settings struct `S`, in which the keys of one table are explicit.
#[derive(Debug)]
pub struct Section<S>(pub S);

impl<'de, S: ReadKey> Deserialize<'de> for Section<S> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SectionVisitor(PhantomData)).map(Self)
    }
}

struct SectionVisitor<S>(PhantomData<S>);

impl<'de, S: ReadKey> Visitor<'de> for SectionVisitor<S> {
    type Value = S;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of settings")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<S, M::Error> {
        let mut entries: Vec<(&str, S)> = Vec::new();
        while let Some(key) = map.next_key_seed(KeyVisitor::<S>(PhantomData))? {
            let value = S::read_key(key, &mut map)?;
            for (earlier_key, earlier_value) in &entries {
                if *earlier_key == key {
                    return Err(de::Error::duplicate_field(key));
                }
                // The keys of a table have no order, so the result must not depend on it.
                if merge_all([earlier_value, &value]) != merge_all([&value, earlier_value]) {
                    return Err(de::Error::custom(format!(
                        "`{key}` conflicts with `{earlier_key}`: they give one field two values"
                    )));
                }
            }
            entries.push((key, value));
        }
        Ok(merge_all(entries.iter().map(|(_, value)| value)))
    }
}

fn merge_all<'a, S: ReadKey + 'a>(values: impl IntoIterator<Item = &'a S>) -> S {
    let mut merged = S::default();
    for value in values {
        merged.merge_from(value.clone(), true);
    }
    merged
}

/// Rejects a key while it is being read, so that the format's error has the key's position.
struct KeyVisitor<S>(PhantomData<S>);

impl<'de, S: ReadKey> DeserializeSeed<'de> for KeyVisitor<S> {
    type Value = &'static str;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_identifier(self)
    }
}

impl<S: ReadKey> Visitor<'_> for KeyVisitor<S> {
    type Value = &'static str;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the name of a setting")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<Self::Value, E> {
        if S::CODE_ONLY.contains(&key) {
            return Err(E::custom(format!(
                "`{key}` can be set only in code, with the method of that name"
            )));
        }
        let known_key = S::KEYS.iter().copied().find(|&name| name == key);
        known_key.ok_or_else(|| E::unknown_field(key, S::KEYS))
    }
}
