//! Tells the linker the board's memory layout.

fn main() {
    println!("cargo::rerun-if-changed=memory.x");
    println!("cargo::rustc-link-search={}", env!("CARGO_MANIFEST_DIR"));
    for feature in ["GROUPS", "LOG"] {
        let is_on = std::env::var_os(format!("CARGO_FEATURE_{feature}")).is_some();
        println!("cargo::rustc-link-arg-bins=--defsym=HAS_{feature}={}", u8::from(is_on));
    }
    println!("cargo::rustc-link-arg-bins=-Tlink.x");
    // Generic code often comes out the same for several types.
    println!("cargo::rustc-link-arg-bins=--icf=all");
}
