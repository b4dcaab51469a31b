//! Boilerplate that several layers share.

/// `Debug` for types that hold closures, requests or futures, which need not be `Debug`.
macro_rules! opaque_debug {
    ($($name:ident $(<$($param:ident $(: $bound:path)?),*>)?),*) => {$(
        impl$(<$($param $(: $bound)?),*>)? std::fmt::Debug for $name$(<$($param),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

/// The `name` and `listen` methods of a layer, given the path from `self` to its `Listeners`.
macro_rules! listener_methods {
    ($($path:ident).+) => {
        /// Sets the name that this layer's events carry.
        #[must_use]
        pub fn name(self, name: impl Into<String>) -> Self {
            self.$($path).+.set_name(name);
            self
        }

        /// Adds a listener for this layer's events.
        #[must_use]
        pub fn listen(
            self,
            listener: impl Fn(&$crate::telemetry::Source<'_>, &$crate::telemetry::Event)
            + Send
            + Sync
            + 'static,
        ) -> Self {
            self.$($path).+.add(listener);
            self
        }
    };
}

/// Constructors that pass a named protocol's rules, and any arguments, to `Self::new`.
macro_rules! named_constructors {
    (@one $(#[$doc:meta])* $method:ident $name:ident ($($arg:ident: $type:ty),*)) => {
        $(#[$doc])*
        pub fn $method($($arg: $type),*) -> Self
        where
            $crate::rules::named::$name: $crate::rules::named::Is<P>,
        {
            Self::new(<$crate::rules::named::$name as $crate::rules::named::Is<P>>::rules(), $($arg),*)
        }
    };
    (clients $args:tt) => {
        named_constructors!(@one
            /// For an HTTP client.
            http Http $args);
        named_constructors!(@one
            /// For a gRPC client.
            grpc Grpc $args);
    };
    (server $args:tt) => {
        named_constructors!(@one
            /// For an HTTP or gRPC server.
            server Server $args);
    };
}
