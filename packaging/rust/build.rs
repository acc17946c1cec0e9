//! Links libkernlet, from the install that KERNLET_PREFIX names or else from the system's folders.

fn main() {
    println!("cargo:rerun-if-env-changed=KERNLET_PREFIX");
    if let Ok(prefix) = std::env::var("KERNLET_PREFIX") {
        println!("cargo:rustc-link-search=native={prefix}/lib");
    }
    println!("cargo:rustc-link-lib=dylib=kernlet");
}
