//! The header against the code, and C programs against both libraries.

#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const HEADER: &str = "include/pagepool.h";

fn check_header(header: &str, config: &str, sources: &[&str]) {
    let config = cbindgen::Config::from_file(config).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let builder = sources.iter().fold(builder, cbindgen::Builder::with_src);
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(header, &generated).unwrap();
    }
    assert!(fs::read(header).unwrap() == generated, "run this test with UPDATE_HEADER=1");
}

#[test]
fn the_header_is_what_the_code_generates() {
    check_header(HEADER, "cbindgen.toml", &["src/lib.rs"]);
}

#[test]
fn the_internal_header_is_what_the_code_generates() {
    let sources = ["src/internal/mod.rs", "src/python/caller.rs"];
    check_header("../python/src/pagepool/_torch/internal.h", "cbindgen-internal.toml", &sources);
}

fn run(command: &mut Command) {
    let output = command.env_remove("PAGEPOOL_CONF").output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&text));
}

/// The folder with both libraries. Cargo builds neither for a test.
fn libraries() -> PathBuf {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    run(Command::new(env!("CARGO"))
        .args(["build", "-p", "pagepool-c", "--target-dir"])
        .arg(target));
    target.join("debug")
}

/// Builds `source` as C with the shared library and as C++ with the static one. Runs each in a
/// folder of its own, which `prepare` and `inspect` see before and after.
fn run_both_ways(source: &str, prepare: impl Fn(&Path), inspect: impl Fn(&Path)) {
    let libraries = libraries();
    let shared = ["-lpagepool", "-lpthread", "-ldl"].as_slice();
    let fixed = ["-l:libpagepool.a", "-lpthread", "-ldl", "-lm"].as_slice();
    for (compiler, language, links) in
        [("cc", ["-xc", "-std=c99"], shared), ("c++", ["-xc++", "-std=c++11"], fixed)]
    {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("program");
        run(Command::new(compiler)
            .args(language)
            .args(["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-Iinclude", source, "-o"])
            .arg(&program)
            .arg("-L")
            .arg(&libraries)
            .args(links));
        prepare(folder.path());
        let usual = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let ours = [folder.path().into(), libraries.clone()].into_iter();
        let search = env::join_paths(ours.chain(env::split_paths(&usual))).unwrap();
        run(Command::new(&program)
            .current_dir(&folder)
            .env("LD_LIBRARY_PATH", search)
            .env("STAND_IN", "13000"));
        inspect(folder.path());
    }
}

#[test]
fn a_program_passes_on_the_simulated_device() {
    // The program never destroys the pool that records.
    let has_trace = |folder: &Path| {
        let trace = fs::read_to_string(folder.join("run.trace")).unwrap();
        let events: Vec<_> = trace.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(events, ["a 0 1000 0", "s", "u 0 1", "f 0"]);
    };
    run_both_ways("tests/simulated.c", |_| {}, has_trace);
}

#[test]
fn a_program_passes_on_the_stand_in_driver() {
    let add_driver = |folder: &Path| {
        run(Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
            .args(["--edition=2024", "--crate-type=cdylib", "--cap-lints=allow"])
            .args(["../../tests/libcuda/lib.rs", "-o"])
            .arg(folder.join("libcuda.so.1")));
        std::os::unix::fs::symlink("libcuda.so.1", folder.join("libcuda.so")).unwrap();
    };
    run_both_ways("tests/on_cuda.c", add_driver, |_| {});
}

#[test]
fn a_size_with_no_unit_gives_a_warning_on_standard_error() {
    let (folder, libraries) = (tempfile::tempdir().unwrap(), libraries());
    let [source, program] = ["twice.c", "twice"].map(|name| folder.path().join(name));
    let create = r#"pagepool_create_simulated(1 << 30, "limit=8192", &pool)"#;
    let main = format!("int main(void) {{ pagepool_pool *pool; return {create} || {create}; }}");
    fs::write(&source, main).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-include", HEADER]).arg(source).arg("-o").arg(&program);
    run(cc.arg("-L").arg(&libraries).arg("-lpagepool"));
    let mut program = Command::new(program);
    program.env("LD_LIBRARY_PATH", libraries).env("PAGEPOOL_CONF", "max_cached=128");
    let errors = String::from_utf8(program.output().unwrap().stderr).unwrap();
    assert_eq!(["128MiB", "8192MiB"].map(|size| errors.matches(size).count()), [1, 2], "{errors}");
}

#[test]
fn the_benchmark_compiles() {
    run(Command::new("cc")
        .args(["-std=c99", "-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror"])
        .args(["-Iinclude", "benches/pairs.c"]));
}

#[test]
#[ignore = "needs a GPU"]
fn a_program_passes_on_a_gpu() {
    run_both_ways("tests/on_cuda.c", |_| {}, |_| {});
}
