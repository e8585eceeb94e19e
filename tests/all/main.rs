//! The integration tests, as one binary so that they link once.

mod arena;
mod backings;
mod buckets;
mod cli;
mod config;
mod figures;
mod gpu;
mod handles;
mod release;
mod running_out;
mod stats;
mod streams;
mod support;
mod traces;
