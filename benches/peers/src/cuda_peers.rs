//! PyTorch's allocator, pagepool in its place, and `cudaMallocAsync`. Each runs `cuda_peers.cpp` in
//! a process of its own, since PyTorch reads its mode once.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::rc::Rc;
use std::{env, fs};

use tempfile::TempDir;

use crate::Result;
use crate::events::Events;
use crate::passes::{Clock, Contender, Pass, Run};

pub const THROUGH_PYTORCH: &str = "pagepool through PyTorch";
pub const EXPANDABLE: &str = "PyTorch expandable";

/// Those whose names are `wanted`.
pub fn prepare(wanted: impl Fn(&str) -> bool) -> Result<Vec<Peer>> {
    let folder = Rc::new(tempfile::tempdir()?);
    let program = compile(folder.path())?;
    let command = |arguments: &[&str], mode| {
        let mut command = Command::new(&program);
        command.args(arguments).env("PYTORCH_ALLOC_CONF", mode);
        command.env_remove("PYTORCH_CUDA_ALLOC_CONF").env_remove("PAGEPOOL_CONF");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    };
    let script = "from pagepool import _native; from pagepool._torch import build; \
        from sysconfig import get_config_var as var; \
        print(var('LIBDIR') + '/' + var('INSTSONAME'), _native.__file__, \
        build.built_library(), sep='\\n')";
    let ours = python(script).ok_or("python3 lacks pagepool, or cannot build its class")?;
    let through_pytorch: Vec<_> = ["pytorch"].into_iter().chain(ours.lines()).collect();
    let peers = [
        (THROUGH_PYTORCH, command(&through_pytorch, "")),
        ("PyTorch", command(&["pytorch"], "expandable_segments:False")),
        (EXPANDABLE, command(&["pytorch"], "expandable_segments:True")),
        ("cudaMallocAsync", command(&["async"], "")),
    ];
    let peers = peers.into_iter().filter(|(name, _)| wanted(name));
    Ok(peers.map(|(name, command)| Peer { name, command, _program: Rc::clone(&folder) }).collect())
}

fn compile(folder: &Path) -> Result<PathBuf> {
    let (torch, cuda) = (torch_folder()?, cuda_folder()?);
    let (source, program) = (folder.join("cuda_peers.cpp"), folder.join("cuda_peers"));
    fs::write(&source, include_str!("cuda_peers.cpp"))?;
    let mut command = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    command.args(["-O2", "-std=c++20"]).arg(&source).arg("-o").arg(&program);
    for root in [&torch, &cuda] {
        command.arg("-I").arg(root.join("include"));
    }
    let libraries = [torch.join("lib"), cuda.join("lib64"), cuda.join("lib")];
    for folder in &libraries {
        command.arg("-L").arg(folder).arg(format!("-Wl,-rpath,{}", folder.display()));
    }
    // Toolkits from pip have the runtime only under its versioned name.
    let files = libraries.iter().flat_map(fs::read_dir).flatten().flatten();
    let runtime = files
        .filter(|file| file.file_name().to_string_lossy().starts_with("libcudart.so"))
        .map(|file| file.path())
        .min()
        .ok_or_else(|| format!("no libcudart in {}; set CUDA_HOME", cuda.display()))?;
    command.arg("-Wl,--no-as-needed,--allow-shlib-undefined").arg(runtime);
    command.args(["-ltorch_cuda", "-ltorch_cpu", "-lc10_cuda", "-lc10", "-ldl"]);
    match command.status() {
        Ok(status) if status.success() => Ok(program),
        Ok(_) => Err("the peers' program did not compile".into()),
        Err(error) => Err(format!("no C++ compiler: {error}").into()),
    }
}

/// What a script prints, if it succeeds.
fn python(script: &str) -> Option<String> {
    let output = Command::new("python3").args(["-c", script]).output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}

fn torch_folder() -> Result<PathBuf> {
    let script = "import importlib.util; print(importlib.util.find_spec('torch').origin)";
    Ok(Path::new(python(script).ok_or("python3 has no PyTorch")?.trim()).with_file_name(""))
}

fn cuda_folder() -> Result<PathBuf> {
    let above_nvcc = || {
        let path = env::var_os("PATH")?;
        let nvcc = env::split_paths(&path).find_map(|bin| bin.join("nvcc").canonicalize().ok())?;
        Some(nvcc.parent()?.parent()?.to_owned())
    };
    let folder = env::var_os("CUDA_HOME").map(PathBuf::from).or_else(above_nvcc);
    Ok(folder.ok_or("no CUDA toolkit: put nvcc on the PATH, or set CUDA_HOME")?)
}

pub struct Peer {
    name: &'static str,
    command: Command,
    _program: Rc<TempDir>,
}

struct Process {
    child: Child,
    input: BufWriter<ChildStdin>,
    output: BufReader<ChildStdout>,
}

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or("no pipes")?;
        let mut process =
            Self { child, input: BufWriter::new(input), output: BufReader::new(output) };
        // Its start-up must be over before anything is timed. That includes making its pool.
        ["load 1 1 2 1 0 0 0 0 0", "pass 2", "empty"]
            .iter()
            .try_for_each(|command| process.ask(command).map(drop))?;
        Ok(process)
    }

    fn ask(&mut self, command: &str) -> Result<Vec<u64>> {
        writeln!(self.input, "{command}")?;
        self.input.flush()?;
        let mut line = String::new();
        if self.output.read_line(&mut line)? == 0 {
            return Err(format!("its process ended: {}", self.child.wait()?).into());
        }
        Ok(line.split_whitespace().map(str::parse).collect::<std::result::Result<_, _>>()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either fails only if the process has ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Contender for Peer {
    fn name(&self) -> &'static str {
        self.name
    }

    fn start<'a>(&'a mut self, events: &'a Events) -> Result<Box<dyn Run + 'a>> {
        Ok(Box::new(self.load(events)?))
    }
}

impl Peer {
    /// In a new process, since a shared pool's budget would remember the trace before. Every peer
    /// gets the same fresh start.
    pub fn load(&mut self, events: &Events) -> Result<PeerRun> {
        let mut process = Process::start(&mut self.command)?;
        writeln!(process.input, "load {} {} {}", events.slots, events.streams, events.all.len())?;
        for event in &events.all {
            writeln!(process.input, "{} {} {}", event.bytes, event.slot, event.stream)?;
        }
        process.ask("")?;
        Ok(PeerRun { peer: process, count: events.all.len() })
    }
}

pub struct PeerRun {
    peer: Process,
    count: usize,
}

impl PeerRun {
    /// Whether a pass from empty survives this cap, which stays in force.
    pub fn fits(&mut self, cap: usize) -> Result<bool> {
        Ok(*self.peer.ask(&format!("fits {cap}"))?.first().ok_or("it takes no cap")? == 1)
    }
}

impl Run for PeerRun {
    fn pass(&mut self, clock: Clock) -> Result<Pass> {
        let nanoseconds = self.peer.ask(&format!("pass {}", clock.batch(self.count)))?;
        Ok(Pass { nanoseconds, in_driver: None })
    }

    fn peak_reserved(&mut self) -> Result<usize> {
        Ok(*self.peer.ask("peak")?.first().ok_or("it gave no peak")? as usize)
    }
}
