//! Gives the library the name `libcuda.so`, and makes it depend on the driver, `libcuda.so.1`.
//!
//! A program that opens `libcuda.so` at run time then gets this library, which is loaded already,
//! and finds the calls that it lacks in the driver behind it.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    // An empty library with the driver's name, so that the build needs no driver.
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    let (source, driver) = (folder.join("empty.rs"), folder.join("empty.so"));
    fs::write(&source, "")?;
    let built = Command::new(env::var("RUSTC")?)
        .args(["--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libcuda.so.1"])
        .args(["--target", &env::var("TARGET")?])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg("-o")
        .args([&driver, &source])
        .status()?;
    if !built.success() {
        return Err("cannot build the empty libcuda.so.1".into());
    }
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so,-z,nodelete,--no-as-needed");
    println!("cargo::rustc-cdylib-link-arg={}", driver.display());
    Ok(())
}
