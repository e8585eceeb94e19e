//! The real CUDA code against a stand-in driver, for set-ups that one GPU cannot show.

mod captures;
mod compare;
mod doctor;
pub mod driver;
mod faults;
mod older_drivers;
mod two_devices;
mod typed;
