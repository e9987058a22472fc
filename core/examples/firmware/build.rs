//! Tells the linker the board's memory layout.

fn main() {
    println!("cargo::rerun-if-changed=memory.x");
    println!("cargo::rustc-link-search={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rustc-link-arg-bins=-Tlink.x");
    // Generic code often comes out the same for several types.
    println!("cargo::rustc-link-arg-bins=--icf=all");
}
