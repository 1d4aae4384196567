//! Applies the recipe.

use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=recipe.py");
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    let folder = std::env::var("OUT_DIR").expect("cargo sets it");
    let status = Command::new("python3").args(["recipe.py", &folder]).status();
    assert!(status.expect("cannot run python3").success(), "recipe.py failed");
}
