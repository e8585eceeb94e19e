//! The options that choose a device and a kind of memory.

use clap::{Args, ValueEnum};
use pagepool::backing::Properties;
use pagepool::backing::cuda::{Cuda, CudaOptions};
use pagepool::backing::sim::{SimDevice, SimOptions};
use pagepool::{Backing, BackingError, MemoryKind, Size};

use crate::CliError;

#[derive(Clone, Copy)]
pub enum DeviceChoice {
    Auto,
    Sim,
    Cuda(usize),
}

pub fn parse_choice(text: &str) -> Result<DeviceChoice, String> {
    match text.trim().to_lowercase().as_str() {
        "auto" => Some(DeviceChoice::Auto),
        "sim" => Some(DeviceChoice::Sim),
        "cuda" => Some(DeviceChoice::Cuda(0)),
        other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(DeviceChoice::Cuda),
    }
    .ok_or_else(|| "expected auto, sim, cuda or cuda:N".into())
}

#[derive(Clone, Copy, ValueEnum)]
pub enum MemoryChoice {
    Device,
    Managed,
    Pinned,
    /// Managed where that works, else pinned
    Unified,
}

impl MemoryChoice {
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
pub struct DeviceArgs {
    /// Where to run; auto takes the first GPU, or the simulated device if there is none
    #[arg(long, value_name = "auto|sim|cuda[:N]", default_value = "auto", value_parser = parse_choice)]
    device: DeviceChoice,
    /// The capacity of the simulated device, which auto then takes [default: 80GiB]
    #[arg(long, value_name = "SIZE")]
    device_memory: Option<Size>,
    /// The kind of memory
    #[arg(long, value_enum, default_value = "device", ignore_case = true)]
    memory: MemoryChoice,
    /// Take it from a stream-ordered pool of the driver's, where there is one
    #[arg(long)]
    stream_ordered: bool,
}

pub enum OpenDevice {
    Sim(SimDevice),
    Cuda(Cuda),
}

impl OpenDevice {
    pub fn properties(&self) -> Properties {
        match self {
            Self::Sim(device) => device.properties(),
            Self::Cuda(device) => device.properties(),
        }
    }
}

impl DeviceArgs {
    /// The options for device memory that is not stream-ordered.
    pub fn plain(device: DeviceChoice, device_memory: Option<Size>) -> Self {
        Self { device, device_memory, memory: MemoryChoice::Device, stream_ordered: false }
    }

    pub fn open(&self) -> Result<OpenDevice, CliError> {
        match (self.device, self.device_memory) {
            (DeviceChoice::Cuda(_), Some(_)) => Err(CliError::input(
                "--device-memory sizes the simulated device; on a GPU use --set limit=SIZE",
            )),
            (DeviceChoice::Cuda(ordinal), None) => self.open_cuda(ordinal),
            // Probe for device memory, whatever kind was asked for: only a missing GPU should lead
            // to the simulated device, and not a GPU that lacks that kind.
            (DeviceChoice::Auto, None) => match CudaOptions::device().choose(0) {
                Err(BackingError::Unavailable(_)) => self.open_sim(),
                _ => self.open_cuda(0).map_err(|failure| {
                    CliError::run(format!("{}; --device sim needs no GPU", failure.message))
                }),
            },
            (DeviceChoice::Sim | DeviceChoice::Auto, _) => self.open_sim(),
        }
    }

    fn open_cuda(&self, ordinal: usize) -> Result<OpenDevice, CliError> {
        let options = self.memory.options().stream_ordered(self.stream_ordered);
        options.open(ordinal).map(OpenDevice::Cuda).map_err(CliError::run)
    }

    fn open_sim(&self) -> Result<OpenDevice, CliError> {
        let mut options = SimOptions::default();
        if let Some(size) = self.device_memory {
            options.capacity = size.of(options.capacity);
        }
        options.stream_ordered = self.stream_ordered;
        options.memory = match self.memory {
            MemoryChoice::Device => MemoryKind::Device,
            MemoryChoice::Managed | MemoryChoice::Unified => MemoryKind::Managed,
            MemoryChoice::Pinned => MemoryKind::Pinned,
        };
        let device = SimDevice::with_options(&options);
        if options.capacity == 0 || device.properties().capacity != options.capacity {
            return Err(CliError::input("--device-memory must be above zero, and 64TiB at most"));
        }
        Ok(OpenDevice::Sim(device))
    }
}
