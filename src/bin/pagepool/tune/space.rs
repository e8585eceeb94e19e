//! The settings that a search may change, and the values that it tries.

use pagepool::Config;

/// The keys to search, with the most influential first, and their values. Left out are keys that a
/// program relies on, such as `alignment`, keys whose effect a replay cannot show, and values that
/// would keep idle memory for ever. So are `cross_stream` and `source`: their other values can wait
/// for the whole device, or let memory grow with a lead that the trace does not show. Only
/// [`SearchSpace::last_resorts`] changes those two.
const AXES: [(&str, &[&str]); 10] = [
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
    ("move_chunks", &["true", "false"]),
];

/// The first grid. Chunk size and waste budget trade memory for driver time together, so changing
/// one at a time would miss good pairs.
const COARSE_CHUNKS: [&str; 4] = ["4MiB", "12MiB", "32MiB", "128MiB"];
const COARSE_WASTES: [&str; 3] = ["0%", "3%", "none"];

pub struct SearchSpace {
    /// The settings before the search.
    base: Config,
    /// The user's list of settings, which overrides any other.
    held: String,
    limit: Option<usize>,
}

impl SearchSpace {
    pub const AXES: usize = AXES.len();

    pub fn new(base: Config, held: String, limit: Option<usize>) -> Self {
        Self { base, held, limit }
    }

    /// The settings before the search, under the limit.
    pub fn start(&self) -> Config {
        let limit = self.limit.map(|bytes| format!("limit={bytes}")).unwrap_or_default();
        self.change(&self.base, &limit).unwrap_or_else(|| self.base.clone())
    }

    /// The configs to start from: the presets, and the coarse grid. A limit makes chunks smaller,
    /// which can cost time, so each comes without it too.
    pub fn seeds(&self) -> Vec<Config> {
        let presets = Config::presets().map(|name| format!("preset={name}"));
        let grid = COARSE_CHUNKS.iter().flat_map(|chunk| {
            COARSE_WASTES.map(|waste| format!("chunk_size={chunk}, max_waste={waste}"))
        });
        let bases = [&self.start(), &self.base];
        let both = |list: String| bases.map(|base| self.change(base, &list));
        presets.chain(grid).flat_map(both).flatten().collect()
    }

    /// The presets with their own `source` and `cross_stream`, for when nothing else fits.
    pub fn last_resorts(&self) -> Vec<Config> {
        let bases = [&self.start(), &self.base];
        let both = |name| bases.map(|base| self.apply(base, &format!("preset={name}")));
        Config::presets().flat_map(both).flatten().filter_map(|config| self.hold(config)).collect()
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

    /// `from` with one key back where it started, for each key that is not.
    pub fn simpler(&self, from: &Config) -> Vec<Config> {
        self.start().changes_from(from).iter().filter_map(|line| self.change(from, line)).collect()
    }

    fn change(&self, from: &Config, list: &str) -> Option<Config> {
        let mut config = self.apply(from, list)?;
        // A preset sets these too.
        (config.source, config.cross_stream) = (from.source, from.cross_stream);
        self.hold(config)
    }

    fn apply(&self, from: &Config, list: &str) -> Option<Config> {
        let mut config = from.clone();
        config.apply_list(list).ok().map(|()| config)
    }

    fn hold(&self, mut config: Config) -> Option<Config> {
        // A program that has turned moves off may rely on that.
        config.move_chunks &= self.base.move_chunks;
        self.apply(&config, &self.held)
    }
}
