// The error must say: add `.build()?`

fn main() {
    let _: axum::Router = axum::Router::new().layer(tower_keel::Keel::server());
}
