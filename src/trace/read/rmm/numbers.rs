//! The numbers of a log. One that a spreadsheet has reformatted is refused, since it may have lost
//! digits, and `512.000` may mean either of two sizes.

use crate::trace::read::quoted;

pub(super) const REFORMATTED: &str =
    "a spreadsheet has probably reformatted the number; use the log as RMM wrote it";

pub(super) fn size(text: &str) -> Result<u64, String> {
    text.parse().map_err(|_| refusal("Size must be a whole number of bytes", text))
}

/// Parses a pointer or a stream. It only has to be distinct, so its base does not matter.
pub(super) fn handle(column: &str, text: &str) -> Result<u64, String> {
    if text.eq_ignore_ascii_case("(nil)") {
        return Ok(0);
    }
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(hex, 16)
        .map_err(|_| refusal(&format!("{column} must be an address such as 0x7f00"), text))
}

fn refusal(rule: &str, text: &str) -> String {
    let is_digit = |letter: char| letter.is_ascii_digit();
    let problem = format!("{rule}, not {}", quoted(text));
    // Grouping marks, decimals and exponents all come after a digit.
    if text.starts_with(is_digit) && !text.chars().all(is_digit) {
        return format!("{problem}; {REFORMATTED}");
    }
    problem
}
