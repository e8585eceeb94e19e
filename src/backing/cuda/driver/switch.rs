//! The environment variables that switch something off for a whole process.

/// Fails, with the reason, if the variable is `0` or `false`.
pub(crate) fn check(variable: &str) -> Result<(), String> {
    let value = std::env::var(variable).unwrap_or_default();
    let is_off = ["0", "false"].contains(&value.trim().to_lowercase().as_str());
    if is_off { Err(format!("{variable} is {value}")) } else { Ok(()) }
}
