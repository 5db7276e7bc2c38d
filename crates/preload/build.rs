//! Link options of `libebbtide.so`.

fn main() {
    for option in [
        "-soname=libebbtide.so",
        // A hook's address must be ours even if an earlier preload exports the same name.
        "-Bsymbolic-functions",
        // Our thread and our exit handler outlive any `dlclose`.
        "-z,nodelete",
    ] {
        println!("cargo::rustc-cdylib-link-arg=-Wl,{option}");
    }
}
