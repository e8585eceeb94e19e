//! Whole numbers as a spreadsheet may have rewritten them.

use crate::trace::read::quoted;

const MARKS: [char; 2] = ['.', ','];

/// What one cell says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Number {
    Plain(u64),
    /// With this mark between its thousands.
    Grouped(u64, char),
    /// With zeros after this decimal mark.
    Decimal(u64, char),
    /// Ambiguous, like `512.000`: this value, or a thousand times as much if the mark groups.
    Either(u64, char),
    /// With this many significant digits.
    Scientific(u64, u32),
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn digits_in(number: u64) -> u32 {
    number.checked_ilog10().map_or(0, |log| log + 1)
}

fn number(text: &str) -> Option<Number> {
    if is_digits(text) {
        return text.parse().ok().map(Number::Plain);
    }
    if let Some((mantissa, exponent)) = text.split_once(['e', 'E']) {
        return scientific(mantissa, exponent.parse().ok()?);
    }
    let decimal = text.rfind(MARKS).and_then(|at| {
        let (whole, mark, zeros) = (&text[..at], char::from(text.as_bytes()[at]), &text[at + 1..]);
        let is_whole = is_digits(zeros) && zeros.bytes().all(|byte| byte == b'0');
        let value = match grouped(whole) {
            Some((value, other)) if other != mark => value,
            _ => whole.parse().ok().filter(|_| is_digits(whole))?,
        };
        is_whole.then_some((value, mark))
    });
    match (decimal, grouped(text)) {
        (Some((value, mark)), Some(_)) => Some(Number::Either(value, mark)),
        (Some((value, mark)), None) => Some(Number::Decimal(value, mark)),
        // No size has a fraction, so `1.668` can only be grouped.
        (None, grouped) => grouped.map(|(value, mark)| Number::Grouped(value, mark)),
    }
}

/// Parses a number with marks between its groups of digits, and gives the mark too. Groups have
/// three digits, or two before the last group, as in India.
fn grouped(text: &str) -> Option<(u64, char)> {
    let mark = text.chars().find(|letter| !letter.is_ascii_digit())?;
    let groups: Vec<_> = text.split(mark).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    let is_grouped = (mark.is_whitespace() || ".,'\u{2019}".contains(mark))
        && groups.iter().all(|group| is_digits(group))
        && (first.len() <= 3 && !first.starts_with('0'))
        && [2, 3].iter().any(|length| middle.iter().all(|group| group.len() == *length))
        && last.len() == 3;
    Some((groups.concat().parse().ok().filter(|_| is_grouped)?, mark))
}

fn scientific(mantissa: &str, exponent: i32) -> Option<Number> {
    let (whole, fraction) = mantissa.split_once(MARKS).unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let value: u128 = digits.parse().ok().filter(|_| is_digits(&digits))?;
    let shift = exponent.checked_sub(fraction.len() as i32)?;
    let power = 10_u128.checked_pow(shift.unsigned_abs())?;
    let value = match shift {
        0.. => value.checked_mul(power)?,
        _ => value.is_multiple_of(power).then(|| value / power)?,
    };
    Some(Number::Scientific(value.try_into().ok()?, digits.trim_start_matches('0').len() as u32))
}

/// Parses a pointer or a stream. It only has to be distinct, so its base does not matter.
pub(super) fn handle(column: &str, text: &str) -> Result<u64, String> {
    if text.eq_ignore_ascii_case("(nil)") {
        return Ok(0);
    }
    let hex = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    if let Ok(value) = u64::from_str_radix(hex, 16) {
        return Ok(value);
    }
    let exact = match number(text) {
        Some(Number::Grouped(value, _) | Number::Decimal(value, _) | Number::Either(value, _)) => {
            value
        }
        Some(Number::Scientific(value, digits)) if digits >= digits_in(value) => value,
        Some(Number::Scientific(..)) => return Err(rounded(column, text, "text")),
        _ => {
            return Err(format!(
                "{column} must be an address such as 0x7f00, not {}",
                quoted(text)
            ));
        }
    };
    // Read the digits as hexadecimal, so that `1,000` is the same handle as `1000`.
    Ok(u64::from_str_radix(&exact.to_string(), 16).unwrap_or(exact))
}

fn rounded(column: &str, text: &str, format: &str) -> String {
    format!(
        "{column} {} is in scientific notation, and may have lost digits; use the log as RMM wrote \
         it, or format the column as {format} before saving",
        quoted(text)
    )
}

/// Reads the Size column. Some cells are in doubt until others show how the column is formatted.
#[derive(Default)]
pub(super) struct Sizes {
    /// How the column uses each of `MARKS`.
    marks: [SeparatorUse; 2],
    /// The most significant digits that a size in scientific notation shows.
    precision: u32,
    /// Of the sizes in scientific notation that show fewer digits than they have, the longest: its
    /// number of digits, its line and its text.
    shortened: Option<(u32, u64, String)>,
}

#[derive(Default)]
struct SeparatorUse {
    groups: bool,
    is_decimal: bool,
    /// The lines whose size depends on whether the mark groups or is a decimal point. `example` is
    /// the size on the first of them.
    lines: Vec<u64>,
    example: String,
}

impl Sizes {
    pub fn read(&mut self, text: &str, line: u64) -> Result<u64, String> {
        let Some(number) = number(text) else {
            return Err(format!("Size must be a whole number of bytes, not {}", quoted(text)));
        };
        Ok(match number {
            Number::Plain(value) => value,
            Number::Grouped(value, mark) => {
                self.mark(mark).into_iter().for_each(|mark| mark.groups = true);
                value
            }
            Number::Decimal(value, mark) => {
                self.mark(mark).into_iter().for_each(|mark| mark.is_decimal = true);
                value
            }
            Number::Either(value, mark) => {
                if let Some(mark) = self.mark(mark) {
                    if mark.lines.is_empty() {
                        mark.example = text.into();
                    }
                    mark.lines.push(line);
                }
                value
            }
            Number::Scientific(value, shown) => {
                self.precision = self.precision.max(shown);
                let longest = self.shortened.as_ref().map_or(0, |(digits, ..)| *digits);
                if digits_in(value) > shown.max(longest) {
                    self.shortened = Some((digits_in(value), line, text.into()));
                }
                value
            }
        })
    }

    fn mark(&mut self, letter: char) -> Option<&mut SeparatorUse> {
        MARKS.iter().position(|mark| *mark == letter).map(|index| &mut self.marks[index])
    }

    /// Resolves the ambiguous sizes, and gives the sorted lines whose size is in thousands.
    pub fn settle(self) -> Result<Vec<u64>, (u64, String)> {
        // If other sizes show as many digits as this one has, it has only lost zeros.
        if let Some((_, line, text)) =
            self.shortened.filter(|(digits, ..)| *digits > self.precision)
        {
            return Err((line, rounded("Size", &text, "whole numbers")));
        }
        let mut thousands = Vec::new();
        for SeparatorUse { groups, is_decimal, lines, example } in self.marks {
            if let Some(line) = lines.first().filter(|_| groups == is_decimal) {
                let problem = format!(
                    "Size {} is ambiguous: the zeros may be thousands or decimals; format the \
                     column as whole numbers without separators",
                    quoted(&example)
                );
                return Err((*line, problem));
            }
            thousands.extend(lines.into_iter().filter(|_| groups));
        }
        thousands.sort_unstable();
        Ok(thousands)
    }
}
