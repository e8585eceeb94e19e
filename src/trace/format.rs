//! Tells the formats apart by their first bytes.

use super::import::Layout;

pub(super) enum Format {
    Trace,
    Pickle,
    Json,
    RmmLog(Layout),
}

impl Format {
    /// No valid trace starts as another format does, so whatever is left is read as one.
    pub fn of(start: &[u8]) -> Result<Self, &'static str> {
        match start {
            [0x80, 2..=5, _, ..] => return Ok(Self::Pickle),
            [b'(', b'd' | b'l', b'p', ..] | [b'}' | b']', b'q', 0, ..] => {
                return Err("this is a pickle of protocol 0 or 1; save it with protocol 2 to 5");
            }
            [b'P', b'K', 3, 4, ..] => {
                return Err("this is a zip archive; unpack it, save a spreadsheet as CSV, \
                            or write a snapshot with _dump_snapshot instead of torch.save");
            }
            _ => {}
        }
        if let Some(layout) = Layout::find(start) {
            return Ok(Self::RmmLog(layout));
        }
        match start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start() {
            [b'{' | b'[', ..] => Ok(Self::Json),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err("the text is UTF-16; save it as UTF-8"),
            _ => Ok(Self::Trace),
        }
    }
}
