//! Settings that earlier releases stored, in files and in recordings, and what they mean now.

/// A key, a value that it once took, and the value that has taken its place.
const REPLACED: [(&str, &str, &str); 2] = [
    // Both keep the pool within its budget by waiting. The old wait had no end, and could hang.
    ("cross_stream", "wait", "throttle"),
    // It grew after a millisecond at most.
    ("cross_stream", "poll", "grow"),
];

/// The value that has taken the place of this one, if any has.
pub(super) fn successor(key: &str, value: &str) -> Option<&'static str> {
    let is_named = |(of, old, _): &(&str, &str, _)| *of == key && old.eq_ignore_ascii_case(value);
    REPLACED.into_iter().find(is_named).map(|(.., new)| new)
}

/// Says so, if a value has been replaced.
pub(super) fn warning(key: &str, value: &str) -> Option<String> {
    let new = successor(key, value)?;
    Some(format!("setting `{key}`: {value} is gone, and is read as {new}"))
}
