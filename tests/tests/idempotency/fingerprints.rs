//! A repeat matches its record even if the client re-encoded the body.

use axum::extract::Request;

use crate::support::*;

pub fn build_form(boundary: &str, content_type: &str, fields: &[&str]) -> Request {
    let part = |value| {
        format!("--{boundary}\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n{value}\r\n")
    };
    let body = format!("{}--{boundary}--\r\n", fields.iter().map(part).collect::<String>());
    let content_type = content_type.replace("{}", boundary);
    start_request("shop", "upload-1")
        .header("content-type", content_type)
        .body(body.into())
        .unwrap()
}

pub const FORM: &str = "multipart/form-data; boundary={}";

#[tokio::test(start_paused = true)]
async fn multipart_boundary_is_ignored() {
    let app = App::without_latency(build_layer());
    app.send(build_form("a", FORM, &["a--a", "two"])).await.assert_ran(1);
    let spellings = [
        ("----WebKitFormBoundary7MA4", FORM),
        ("==a b:c==", r#"Multipart/Form-Data; charset=utf-8; Boundary="{}""#),
        ("--=_a/b~1", FORM),
        ("x", "multipart/form-data;boundary={}"),
        ("y", "multipart/form-data ; boundary={};"),
    ];
    for (boundary, content_type) in spellings {
        app.send(build_form(boundary, content_type, &["a--a", "two"])).await.assert_replays(1);
    }
    for fields in [&["b--b", "two"][..], &["two", "a--a"], &["a--at", "wo"], &["a--a"]] {
        app.send(build_form("b", FORM, fields)).await.assert_problem(422, "another request");
    }
}

#[tokio::test(start_paused = true)]
async fn custom_fingerprint_matches_earlier_records() {
    let sorted = |_: &http::request::Parts, body: &[u8]| {
        let mut bytes = body.to_vec();
        bytes.sort_unstable();
        Some(bytes)
    };
    let order = |key, body: &'static str| start_request("ann", key).body(body.into()).unwrap();
    let store_client = FaultyStore::default();
    App::without_latency(store_client.build_layer())
        .send(order("earlier", "ba"))
        .await
        .assert_ran(1);

    let app = App::without_latency(store_client.build_layer().fingerprint(sorted));
    app.send(order("earlier", "ba")).await.assert_replays(1);
    app.send(order("k", "ba")).await.assert_ran(1);
    app.send(order("k", "ab")).await.assert_replays(1);
    app.send(order("k", "ac")).await.assert_problem(422, "another request");
    let elsewhere = start_request("ann", "k").uri("/refunds").body("ab".into()).unwrap();
    app.send(elsewhere).await.assert_problem(422, "another request");
}
