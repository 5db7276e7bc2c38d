//! Each module of the crate uses only those below it in the table of `lib.rs`.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|it| sources(&it.unwrap().path()))
            .collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn dependencies_point_down_the_table() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let rows = include_str!("../src/lib.rs").lines();
    let layers = rows.filter_map(|row| row.strip_prefix("//! | `")?.split('`').next());
    let mut modules: Vec<_> = ["engine"].into_iter().chain(layers).collect();
    // The options refer to the last row.
    modules.insert(modules.len() - 1, "options");
    modules.extend(["request", "error", "sync"]);
    assert!(modules.contains(&"reclaim") && modules.contains(&"device"));

    for (index, module) in modules.iter().enumerate().filter(|it| *it.1 != "sync") {
        for file in sources(&root.join(module)) {
            let text = fs::read_to_string(&file).unwrap();
            let code = text.lines().filter(|line| !line.trim().starts_with("//"));
            for path in code.flat_map(|line| line.split("crate::").skip(1)) {
                let used = path
                    .split(|it: char| !it.is_alphanumeric() && it != '_')
                    .next()
                    .unwrap();
                assert!(modules[index..].contains(&used), "{file:?} uses `{used}`");
            }
        }
    }
}
