//! Makes the binary load the shaderc that it was linked with, and not an older one of the system's.

fn main() {
    println!("cargo:rerun-if-env-changed=SHADERC_LIB_DIR");
    if let (Ok(folder), true) = (std::env::var("SHADERC_LIB_DIR"), cfg!(unix)) {
        println!("cargo:rustc-link-arg=-Wl,-rpath,{folder}");
    }
}
