//! `include/ebbtide.h` is generated from `src/abi.rs`. Run with `UPDATE_HEADER=1` to write it.

use std::path::Path;

use ebbtide_bridge::STATS;
use ebbtide_manager::Stats;

#[test]
fn the_header_matches_the_library() {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(here.join("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(here.join("src/abi.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    let path = here.join("../../include/ebbtide.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert_eq!(
        std::fs::read_to_string(path).unwrap(),
        String::from_utf8(generated).unwrap(),
        "run this test with UPDATE_HEADER=1"
    );
}

/// The engine's structure is copied into the header's, and that is read by the bridge's names.
#[test]
fn the_statistics_have_the_same_fields_in_the_same_order_everywhere() {
    let header = include_str!("../../../include/ebbtide.h");
    let (_, fields) = header.split_once("struct ebbtide_stats {").unwrap();
    let (fields, _) = fields.split_once('}').unwrap();
    let fields = fields.lines().filter(|line| line.ends_with(';'));
    assert_eq!(
        fields.map(str::trim).collect::<Vec<_>>(),
        STATS.map(|name| format!("uint64_t {name};"))
    );

    let fields = STATS.map(|name| format!("{name}: 0")).join(", ");
    assert_eq!(
        format!("{:?}", Stats::default()),
        format!("Stats {{ {fields} }}")
    );
}
