// The error must say: use `Keel::server()`, or put `RespondLayer` outside

fn main() {
    let _: axum::Router = axum::Router::new().layer(tower_keel::BulkheadLayer::server(2));
}
