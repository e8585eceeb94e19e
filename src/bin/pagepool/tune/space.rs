//! The settings that a search may change, and the values that it tries.

use pagepool::{Config, Size};

/// The keys to search, with the most influential first, and their values. Left out are keys that a
/// program relies on, such as `alignment`, keys whose effect a replay cannot show, and values that
/// would keep idle memory for ever.
const AXES: [(&str, &[&str]); 12] = [
    (
        "chunk_size",
        &[
            "2MiB", "4MiB", "6MiB", "8MiB", "12MiB", "16MiB", "20MiB", "24MiB", "32MiB", "48MiB",
            "64MiB", "128MiB", "256MiB",
        ],
    ),
    ("max_waste", &["0%", "0.3%", "0.6%", "auto", "2%", "3%", "5%", "10%", "20%", "50%", "none"]),
    ("max_bucket_page", &["0", "4KiB", "64KiB", "512KiB", "4MiB"]),
    ("sweep_period", &["1000", "5000", "20000", "80000"]),
    ("suspect_threshold", &["1", "2", "5", "20"]),
    ("idle_allowance", &["0", "16MiB", "64MiB", "256MiB"]),
    ("average_weight", &["0.01", "0.1", "1"]),
    ("buckets_per_doubling", &["auto", "2", "4", "32"]),
    ("min_page", &["256", "512", "4KiB"]),
    ("cross_stream", &["throttle", "grow"]),
    ("move_chunks", &["true", "false"]),
    ("source", &["auto", "direct"]),
];

/// The first grid. Chunk size and waste budget trade memory for driver time together, so changing
/// one at a time would miss good pairs.
const COARSE_CHUNKS: [&str; 4] = ["4MiB", "12MiB", "32MiB", "128MiB"];
const COARSE_WASTES: [&str; 3] = ["0%", "3%", "none"];

pub struct SearchSpace {
    /// The user's list of settings, which overrides any other.
    held: String,
    limit: Option<usize>,
}

impl SearchSpace {
    pub const AXES: usize = AXES.len();

    pub fn new(held: String, limit: Option<usize>) -> Self {
        Self { held, limit }
    }

    /// The default config, under the limit.
    pub fn start(&self) -> Config {
        self.change(&Config::default(), "").unwrap_or_default()
    }

    /// The configs to start from: the presets, and the coarse grid.
    pub fn seeds(&self) -> Vec<Config> {
        let presets = Config::presets().map(|name| format!("preset={name}"));
        let grid = COARSE_CHUNKS.iter().flat_map(|chunk| {
            COARSE_WASTES.map(|waste| format!("chunk_size={chunk}, max_waste={waste}"))
        });
        presets.chain(grid).filter_map(|list| self.change(&Config::default(), &list)).collect()
    }

    /// `from` with each value of one key.
    pub fn line(&self, from: &Config, axis: usize) -> Vec<Config> {
        let (key, values) = AXES[axis];
        values.iter().filter_map(|value| self.change(from, &format!("{key}={value}"))).collect()
    }

    /// `from` with up to three keys changed. `below` gives a number below its argument.
    pub fn jump(&self, from: &Config, mut below: impl FnMut(usize) -> usize) -> Option<Config> {
        let axes = [below(2), below(3), below(AXES.len())].map(|axis| AXES[axis]);
        let list = axes.map(|(key, values)| format!("{key}={}", values[below(values.len())]));
        self.change(from, &list.join(","))
    }

    /// `from` with one key back at its default, for each key that is not.
    pub fn simpler(&self, from: &Config) -> Vec<Config> {
        let (defaults, own) = (self.start().to_toml(), from.to_toml());
        let changed = defaults.lines().zip(own.lines()).filter(|(default, own)| default != own);
        changed.filter_map(|(default, _)| self.change(from, default)).collect()
    }

    fn change(&self, from: &Config, list: &str) -> Option<Config> {
        let mut config = from.clone();
        config.limit = self.limit.map(Size::Bytes);
        config.apply_list(list).and_then(|()| config.apply_list(&self.held)).ok()?;
        Some(config)
    }
}

/// The lines of TOML in which a config differs from the default.
pub fn changed_lines(config: &Config) -> Vec<String> {
    let (defaults, own) = (Config::default().to_toml(), config.to_toml());
    let changed = own.lines().zip(defaults.lines()).filter(|(own, default)| own != default);
    changed.map(|(own, _)| own.into()).collect()
}
