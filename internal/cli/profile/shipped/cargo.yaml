description: Rust and cargo, with the registries that your cargo uses
toolchain: cargo
binary: cargo
companions: [rustc, rustdoc, rustfmt, cargo-fmt, cargo-clippy, clippy-driver]
detect: [Cargo.toml]
probe: [cargo, --version]
