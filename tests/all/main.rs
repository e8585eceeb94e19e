//! The integration tests, as one binary so that they link once.
//!
//! Tests on the simulated device queue a write on each buffer, so any unordered reuse fails them.

mod arena;
mod backings;
mod baseline;
mod buckets;
mod cases;
mod cli;
mod cold;
mod compare;
mod config;
mod config_serde;
mod debugging;
mod evidence;
mod faults;
mod figures;
mod fit;
mod governor;
mod gpu;
mod graphs;
mod habits;
mod handles;
mod host_access;
mod host_chunks;
mod host_memory;
mod imports;
mod imports_profile;
mod imports_rmm;
mod imports_snapshot;
#[cfg(target_os = "linux")]
mod launcher;
mod layers;
mod lookup;
mod managed;
mod many_streams;
mod margin;
mod migration;
mod pinned;
mod predictions;
mod raw;
mod recording;
mod regions;
mod registered;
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
mod support;
mod swing;
mod threads;
mod throttle;
mod traces;
mod tune;
mod undeclared_use;
mod unscoped;
mod verdict;
mod warm_up;
mod watching;
