//! The committed header is the one that cbindgen makes of the source.

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate().unwrap();
    if std::env::var_os("REDRAFT_WRITE_HEADER").is_some() {
        bindings.write_to_file("include/redraft.h");
    }
    let mut current = Vec::new();
    bindings.write(&mut current);
    let committed = std::fs::read_to_string("include/redraft.h").unwrap();
    let is_current = committed.lines().eq(String::from_utf8(current).unwrap().lines());
    assert!(is_current, "include/redraft.h is out of date; run this test with REDRAFT_WRITE_HEADER=1");
}
