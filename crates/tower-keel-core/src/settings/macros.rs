//! The macro that declares a settings struct.

/// Declares a settings struct with its defaults, a setter for each field, `Merge` and `Deserialize`.
///
/// `field: Option<T> as T` gives the setter a plain `T`. `shorthands` lists hand-written setters that
/// a file may use as keys, and `code_only` lists builder methods that it may not.
#[macro_export]
macro_rules! settings {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[doc = $doc:literal])* $field:ident: $type:ty $(as $arg:ty)? = $default:expr,)*
        }
        $(shorthands { $($shorthand:ident: $shorthand_type:ty,)* })?
        $(code_only { $($code_only:ident,)* })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[doc = $doc])* pub $field: $type,)*
            explicit_fields: $crate::settings::ExplicitFields<Self>,
        }

        impl Default for $name {
            fn default() -> Self {
                let explicit_fields = $crate::settings::ExplicitFields::new(Self::default);
                Self { $($field: $default,)* explicit_fields }
            }
        }

        impl $name {
            $(
                $(#[doc = $doc])*
                #[must_use]
                pub fn $field(mut self, $field: $crate::settings!(@first $($arg,)? $type,)) -> Self {
                    $crate::settings::Merge::merge_from(&mut self.$field, $field.into(), true);
                    self.explicit_fields.insert(stringify!($field));
                    self
                }
            )*

            /// Merges `changes` into these settings. Each field that it sets replaces the value
            /// here, sections merge field by field, and lists merge as sets.
            #[must_use]
            pub fn and(mut self, changes: Self) -> Self {
                $crate::settings::Merge::merge_from(&mut self, changes, true);
                self
            }

            /// The fields that a setter or a file has set, or that have been assigned to.
            fn get_explicit_fields(&self) -> $crate::settings::ExplicitFields<Self> {
                let mut fields = self.explicit_fields.clone();
                let defaults = (fields.get_defaults)();
                $(if self.$field != defaults.$field && !fields.contains(stringify!($field)) {
                    fields.insert(stringify!($field));
                })*
                fields
            }
        }

        impl $crate::settings::FieldNames for $name {
            const FIELD_NAMES: &[&str] = &[$(stringify!($field)),*];
        }

        impl $crate::settings::Merge for $name {
            fn merge_from(&mut self, other: Self, _: bool) {
                let explicit_fields = other.get_explicit_fields();
                $(
                    let is_explicit = explicit_fields.contains(stringify!($field));
                    self.$field.merge_from(other.$field, is_explicit);
                )*
                self.explicit_fields.insert_all(&explicit_fields);
            }
        }

        #[cfg(feature = "serde")]
        const _: () = {
            use $crate::settings::file::{self, Setting};
            use $crate::settings::{Merge, ReadKey, Section};

            impl ReadKey for $name {
                const KEYS: &[&str] = &[$(stringify!($field),)* $($(stringify!($shorthand),)*)?];
                const CODE_ONLY: &[&str] = &[$($(stringify!($code_only),)*)?];

                fn read_key<'de, M: serde::de::MapAccess<'de>>(
                    key: &str,
                    map: &mut M,
                ) -> Result<Self, M::Error> {
                    let mut settings = Self::default();
                    // Null changes nothing. YAML gives it for a blank value or an empty section.
                    match key {
                        $(stringify!($field) => if let Some(change) = map.next_value()? {
                            settings.$field.apply(change);
                            settings.explicit_fields.insert(key);
                        })*
                        $($(stringify!($shorthand) => if let Some(change) = map.next_value()? {
                            let mut value = <$shorthand_type>::default();
                            value.apply(change);
                            settings = settings.$shorthand(value);
                        })*)?
                        _ => unreachable!("`{key}` is not one of `KEYS`"),
                    }
                    Ok(settings)
                }
            }

            impl Setting for $name {
                type Change = Section<Self>;

                fn apply(&mut self, change: Section<Self>) {
                    self.merge_from(change.0, true);
                }
            }

            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                    file::read(from).map(|Section(settings)| settings)
                }
            }
        };
    };
    (@first $first:ty, $($rest:ty,)?) => { $first };
}
