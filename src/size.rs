//! Byte counts as people write and read them.

use std::fmt;
use std::str::FromStr;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;

/// An amount of memory: a number of bytes, or a share of the device.
///
/// It parses from text in any case, with or without a space. `KiB`, `MiB`, `GiB` and `TiB` count in
/// powers of 1024, and `kB`, `MB`, `GB` and `TB` in powers of 1000.
///
/// ```
/// use pagepool::Size;
///
/// assert_eq!("512MiB".parse(), Ok(Size::Bytes(512 << 20)));
/// assert_eq!("2 gb".parse(), Ok(Size::Bytes(2_000_000_000)));
/// assert_eq!("80%".parse(), Ok(Size::Percent(80.0)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Size {
    /// This many bytes.
    Bytes(usize),
    /// This many hundredths of the device's capacity.
    Percent(f64),
}

impl Size {
    /// The number of bytes this means on a device of `capacity` bytes.
    pub fn of(self, capacity: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (capacity as f64 * percent / 100.0) as usize,
        }
    }
}

/// Text that is not a [`Size`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseSizeError(String);

impl FromStr for Size {
    type Err = ParseSizeError;

    fn from_str(text: &str) -> Result<Self, ParseSizeError> {
        let text = text.trim();
        let problem = |why: &str| ParseSizeError(format!("{text:?} {why}"));
        let malformed = || problem("is not a size such as 512MiB, 2 GB or 80%");
        if let Some(number) = text.strip_suffix('%') {
            let percent: f64 = number.trim().parse().map_err(|_| malformed())?;
            if !(0.0..=100.0).contains(&percent) {
                return Err(problem("is not between 0% and 100%"));
            }
            return Ok(Self::Percent(percent));
        }
        // Whoever writes 0.8 means a share, and would be surprised to get one byte. A large number
        // with a fraction is such a share of some total, worked out by a program.
        let is_share = |bare: f64| {
            bare < MIB as f64 && bare.fract() > 0.0 || (bare == 1.0 && text.contains('.'))
        };
        if text.parse().is_ok_and(is_share) {
            return Err(problem("needs a unit, as in 1.5GiB or 80%"));
        }
        match parse_size::parse_size(text) {
            Ok(bytes) => Ok(Self::Bytes(bytes as usize)),
            Err(parse_size::Error::PosOverflow) => Err(problem("is too large")),
            Err(_) => Err(malformed()),
        }
    }
}

/// Exact, so that it parses back to the same size.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Bytes(bytes) => match units(bytes).find(|(unit, _)| bytes % unit == 0) {
                Some((unit, name)) => write!(f, "{}{name}", bytes / unit),
                None => write!(f, "{bytes}"),
            },
        }
    }
}

/// The units that `bytes` has at least one of, largest first.
fn units(bytes: usize) -> impl Iterator<Item = (usize, &'static str)> {
    [(GIB << 10, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")]
        .into_iter()
        .filter(move |(unit, _)| bytes >= *unit)
}

/// A byte count rounded for reading.
pub fn rounded(bytes: usize) -> String {
    match units(bytes).next() {
        Some((unit, name)) => format!("{:.2} {name}", bytes as f64 / unit as f64),
        None => format!("{bytes} B"),
    }
}
