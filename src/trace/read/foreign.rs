//! What to tell a user whose file is in none of our formats.

/// Adds the formats that are read to the reason why a file seems to be none of them.
pub(super) fn with_formats(problem: &str) -> String {
    format!(
        "{problem}. pagepool reads its own traces (from the `record` setting), PyTorch's memory \
         snapshots (_dump_snapshot) and profiler traces (export_chrome_trace), and RMM's CSV logs"
    )
}

const TIMELINE: &str = "a memory timeline of PyTorch's (export_memory_timeline)";
const ROCM: &str = "the output of ROCm's profiler";

/// Files that are easily mistaken for ours: what each starts with, the texts of which it has one
/// near its start, and its name. White space is left out, which in a Protocol Buffers message takes
/// the tag of the first field with it.
const FORMATS: [(&str, &[&str], &str); 8] = [
    ("[[1", &[","], TIMELINE),
    ("[[-1,", &[","], TIMELINE),
    ("<", &["MemoryTimeline"], TIMELINE),
    ("{", &["\"rocprofiler-sdk-tool\"", "CPUHIPAPI", "CPUHSAAPI"], ROCM),
    ("\"", &["\"KernelName\"", "\"Correlation_Id\""], ROCM),
    ("Index,", &["KernelName"], ROCM),
    ("\x04\x08", &["\x10"], "a pprof profile, such as JAX's memory.prof"),
    ("", &["/host:", "/device:"], "an .xplane.pb profile of JAX's or TensorFlow's"),
];

/// A better message for a file that starts with these bytes and was refused, if its format is known.
pub(super) fn refusal(start: &[u8]) -> Option<String> {
    let text: String = String::from_utf8_lossy(start).split_whitespace().collect();
    let (.., name) = FORMATS.iter().find(|(prefix, marks, _)| {
        // With no prefix to go by, a trace's comments could have the marks, but no field's tag.
        let starts_so =
            if prefix.is_empty() { text.contains('\x12') } else { text.starts_with(prefix) };
        starts_so && marks.iter().any(|mark| text.contains(mark))
    })?;
    Some(with_formats(&format!("this looks like {name}, which cannot be replayed")))
}
