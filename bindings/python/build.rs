//! Lets Cargo link the module without maturin on macOS too, where a linker must be told to leave Python's symbols open.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    pyo3_build_config::add_extension_module_link_args();
}
