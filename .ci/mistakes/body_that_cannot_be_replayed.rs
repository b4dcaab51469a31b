// The error must say: wrap it with `request.map(tower_keel::http::ReplayBody::new)`

use hyper::{Request, body::Incoming};
use hyper_util::client::legacy::{Client, connect::HttpConnector};

fn proxy(client: Client<HttpConnector, Incoming>, request: Request<Incoming>) {
    let _ = tower_keel::Keel::http().build().unwrap().layer(client).request(request);
}

fn main() {}
