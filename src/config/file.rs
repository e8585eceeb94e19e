//! Config files, for the command and for Python's launcher.

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{Config, ConfigError};
use crate::size::MIB;
use crate::unpack;

const MAX_BYTES: usize = MIB;

impl Config {
    /// The checked TOML in a file. An error names the file.
    #[doc(hidden)]
    pub fn read_file(path: &Path) -> Result<String, ConfigError> {
        checked_toml(path).map_err(|error| ConfigError {
            key: None,
            problem: format!("{}: {error}", path.display()),
        })
    }
}

fn checked_toml(path: &Path) -> Result<String, Box<dyn Error>> {
    let (_, content) = unpack::open(File::open(path)?)?;
    let mut bytes = Vec::new();
    if content.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        return Err("a config file may have at most 1 MiB".into());
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text =
        text.ok_or("a TOML file must be saved as UTF-8, or UTF-16 with a byte order mark")?;
    Config::default().apply_toml(&text)?;
    Ok(text)
}
