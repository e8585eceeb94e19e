//! The policy: how much the pool may reserve, how large its chunks are, when memory is old, and how
//! long a wait may last. All of it is arithmetic on numbers that the caller passes in. It takes no
//! lock, reads no clock and calls no driver.

mod chunk_size;
mod governor;
mod patience;
mod swing;
pub(crate) mod tuning;

pub(crate) use self::chunk_size::{ChunkRange, ChunkSizes, Situation};
pub(crate) use self::governor::{Allowance, Ends, Governor, Spent};
pub(crate) use self::patience::Patience;
pub(crate) use self::swing::Peaks;
