//! The options that choose a device and a config.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::backing::sim::{SimDevice, SimOptions};
use pagepool::{Backing, BackingError, Config, MemoryKind, Size};

use crate::Failure;
use crate::text::note;

const MAX_CONFIG_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct Settings {
    /// Read settings from a TOML file; they override PAGEPOOL_CONF
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set one key, such as limit=80% or preset=low_memory; it overrides the file
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Settings {
    pub fn load(&self) -> Result<Config, Failure> {
        let mut config = Config::default();
        config.apply_env().map_err(Failure::input)?;
        if let Some(path) = &self.config {
            apply_file(&mut config, path)?;
        }
        config.apply_list(&self.set.join("\n")).map_err(Failure::input)?;
        Ok(config)
    }
}

/// For the commands whose figures should follow from their arguments alone.
pub fn note_ignored_variable() {
    if std::env::var_os("PAGEPOOL_CONF").is_some_and(|list| !list.is_empty()) {
        note("note: this command ignores PAGEPOOL_CONF");
    }
}

pub fn apply_file(config: &mut Config, path: &Path) -> Result<(), Failure> {
    read_toml(config, path).map_err(|error| Failure::input(format!("{}: {error}", path.display())))
}

fn read_toml(config: &mut Config, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_CONFIG_BYTES {
        return Err("a config file may have at most 1 MiB".into());
    }
    let text = String::from_utf8(bytes).map_err(|_| "a TOML file must be saved as UTF-8")?;
    Ok(config.apply_toml(&text)?)
}

#[derive(Clone, Copy)]
pub enum Choice {
    Auto,
    Sim,
    Cuda(usize),
}

pub fn parse_choice(text: &str) -> Result<Choice, String> {
    match text.trim().to_lowercase().as_str() {
        "auto" => Some(Choice::Auto),
        "sim" => Some(Choice::Sim),
        "cuda" => Some(Choice::Cuda(0)),
        other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(Choice::Cuda),
    }
    .ok_or_else(|| "expected auto, sim, cuda or cuda:N".into())
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Memory {
    Device,
    Managed,
    Pinned,
    /// Managed where that works, else pinned
    Unified,
}

impl Memory {
    pub fn options(self) -> CudaOptions {
        match self {
            Self::Device => CudaOptions::device(),
            Self::Managed => CudaOptions::managed(),
            Self::Pinned => CudaOptions::pinned(),
            Self::Unified => CudaOptions::unified(),
        }
    }
}

#[derive(Args)]
pub struct Target {
    /// Where to run; auto takes the first GPU, or the simulated device if there is none
    #[arg(long, value_name = "auto|sim|cuda[:N]", default_value = "auto", value_parser = parse_choice)]
    device: Choice,
    /// The capacity of the simulated device, which auto then takes [default: 80GiB]
    #[arg(long, value_name = "SIZE")]
    device_memory: Option<Size>,
    /// The kind of memory
    #[arg(long, value_enum, default_value = "device", ignore_case = true)]
    memory: Memory,
    /// Take it from a stream-ordered pool of the driver's, where there is one
    #[arg(long)]
    stream_ordered: bool,
}

pub enum Device {
    Sim(SimDevice),
    Cuda(Cuda),
}

impl Target {
    /// Plain device memory.
    pub fn plain(device: Choice, device_memory: Option<Size>) -> Self {
        Self { device, device_memory, memory: Memory::Device, stream_ordered: false }
    }

    pub fn open(&self) -> Result<Device, Failure> {
        match (self.device, self.device_memory) {
            (Choice::Cuda(_), Some(_)) => Err(Failure::input(
                "--device-memory sizes the simulated device; on a GPU use --set limit=SIZE",
            )),
            (Choice::Cuda(ordinal), None) => self.open_cuda(ordinal),
            // Device memory is asked about, since only the lack of a GPU should mean a simulation.
            (Choice::Auto, None) => match CudaOptions::device().choose(0) {
                Err(BackingError::Unavailable(_)) => self.open_sim(),
                _ => self.open_cuda(0).map_err(|failure| {
                    Failure::run(format!("{}; --device sim needs no GPU", failure.message))
                }),
            },
            (Choice::Sim | Choice::Auto, _) => self.open_sim(),
        }
    }

    fn open_cuda(&self, ordinal: usize) -> Result<Device, Failure> {
        let options = self.memory.options().stream_ordered(self.stream_ordered);
        options.open(ordinal).map(Device::Cuda).map_err(Failure::run)
    }

    fn open_sim(&self) -> Result<Device, Failure> {
        let mut options = SimOptions::default();
        if let Some(size) = self.device_memory {
            options.capacity = size.of(options.capacity);
        }
        options.stream_ordered = self.stream_ordered;
        options.memory = match self.memory {
            Memory::Device => MemoryKind::Device,
            Memory::Managed | Memory::Unified => MemoryKind::Managed,
            Memory::Pinned => MemoryKind::Pinned,
        };
        let device = SimDevice::with_options(&options);
        if options.capacity == 0 || device.properties().capacity != options.capacity {
            return Err(Failure::input("--device-memory must be above zero, and 64TiB at most"));
        }
        Ok(Device::Sim(device))
    }
}
