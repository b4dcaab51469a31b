// The error must say: for reqwest, give its builder to the preset

fn main() {
    let client = tower_keel::Keel::http().build().unwrap().layer(reqwest::Client::new());
    let _ = client.request(hyper::Request::new(String::new()));
}
