//! PyTorch's allocator and `cudaMallocAsync`. Each runs `cuda_peers.cpp` in a process of its own,
//! since PyTorch reads its mode once.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::{env, fs};

use crate::Result;
use crate::events::Events;
use crate::passes::{Clock, Contender, Pass, Run};

pub fn start_all() -> Result<Vec<Box<dyn Contender>>> {
    let folder = tempfile::tempdir()?;
    let program = compile(folder.path())?;
    let peers = [
        ("PyTorch", "pytorch", "expandable_segments:False"),
        ("PyTorch expandable", "pytorch", "expandable_segments:True"),
        ("cudaMallocAsync", "async", ""),
    ];
    let start = |(name, kind, mode)| -> Result<Box<dyn Contender>> {
        let mut command = Command::new(&program);
        command.arg(kind).env("PYTORCH_ALLOC_CONF", mode).env_remove("PYTORCH_CUDA_ALLOC_CONF");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or("no pipes")?;
        let (input, output) = (BufWriter::new(input), BufReader::new(output));
        let mut peer = Peer { name, child, input, output };
        // Its start-up must be over before anything is timed.
        peer.ask("empty")?;
        Ok(Box::new(peer))
    };
    peers.into_iter().map(start).collect()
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
    command.args(["-ltorch_cuda", "-ltorch_cpu", "-lc10_cuda", "-lc10"]);
    match command.status() {
        Ok(status) if status.success() => Ok(program),
        Ok(_) => Err("the peers' program did not compile".into()),
        Err(error) => Err(format!("no C++ compiler: {error}").into()),
    }
}

fn torch_folder() -> Result<PathBuf> {
    let script = "import importlib.util; print(importlib.util.find_spec('torch').origin)";
    let output = Command::new("python3").args(["-c", script]).output().ok();
    let file = output.filter(|output| output.status.success()).ok_or("python3 has no PyTorch")?;
    Ok(Path::new(String::from_utf8(file.stdout)?.trim()).with_file_name(""))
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

struct Peer {
    name: &'static str,
    child: Child,
    input: BufWriter<ChildStdin>,
    output: BufReader<ChildStdout>,
}

impl Peer {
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

impl Drop for Peer {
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
        writeln!(self.input, "load {} {} {}", events.slots, events.streams, events.all.len())?;
        for event in &events.all {
            writeln!(self.input, "{} {} {}", event.bytes, event.slot, event.stream)?;
        }
        self.ask("")?;
        Ok(Box::new(PeerRun { peer: self, count: events.all.len() }))
    }
}

struct PeerRun<'a> {
    peer: &'a mut Peer,
    count: usize,
}

impl Run for PeerRun<'_> {
    fn pass(&mut self, clock: Clock) -> Result<Pass> {
        let nanoseconds = self.peer.ask(&format!("pass {}", clock.batch(self.count)))?;
        Ok(Pass { nanoseconds, in_driver: None })
    }

    fn peak_reserved(&mut self) -> Result<usize> {
        Ok(*self.peer.ask("peak")?.first().ok_or("it gave no peak")? as usize)
    }
}

impl Drop for PeerRun<'_> {
    fn drop(&mut self) {
        // A failure ends the process, which the next command reports.
        let _ = self.peer.ask("empty");
    }
}
