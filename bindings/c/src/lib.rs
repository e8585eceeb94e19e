//! The C interface. The comments on public items go into `include/pagepool.h`, whose opening lines
//! state what every function needs of its pointers and streams.

#![expect(non_camel_case_types, reason = "the names are those of the header")]

mod buffers;
mod device;
mod figures;
mod graphs;
mod handle;
/// cbindgen:ignore
mod internal;
mod limit;
mod pools;
/// cbindgen:ignore
#[cfg(feature = "python")]
mod python;
mod regions;
mod settings;
mod shared;
mod status;
/// cbindgen:ignore
mod warnings;
