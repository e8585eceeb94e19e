//! The real CUDA code against a stand-in driver, for set-ups that one GPU cannot show.

mod all_streams;
mod captures;
mod compare;
mod doctor;
pub mod driver;
mod faults;
mod host_chunks;
mod integrated;
mod older_drivers;
mod peers;
mod raw_streams;
mod regions;
mod sight;
mod status_codes;
mod two_devices;
mod typed;
mod undeclared;
