//! The integration tests, as one binary so that they link once.

mod arena;
mod backings;
mod baseline;
mod buckets;
mod cases;
mod cli;
mod compare;
mod config;
mod config_serde;
mod debugging;
mod faults;
mod figures;
mod gpu;
mod graphs;
mod habits;
mod handles;
mod host_access;
mod host_chunks;
mod host_memory;
mod imports;
mod imports_rmm;
mod imports_snapshot;
#[cfg(target_os = "linux")]
mod launcher;
mod layers;
mod lookup;
mod managed;
mod many_streams;
mod migration;
mod pacing;
mod pinned;
mod raw;
mod recording;
mod release;
mod running_out;
#[cfg(unix)]
mod sim_fork;
mod sim_order;
mod sim_scale;
mod sim_waits;
mod spill;
#[cfg(target_os = "linux")]
mod stand_in;
mod stats;
mod stream_ordered;
mod streams;
mod stride;
mod support;
mod threads;
mod throttle;
mod traces;
mod tune;
mod undeclared_use;
mod watching;
