//! Generates the gRPC client and server. protox needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "grpc")]
    tonic_prost_build::configure()
        .bytes(".")
        .compile_fds(protox::compile(["pay.proto"], ["proto"])?)?;
    Ok(())
}
