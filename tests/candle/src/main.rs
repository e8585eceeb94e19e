//! pagepool in one program with the cudarc features that candle selects.
//!
//! It links the stand-in driver, so on Linux it needs no toolkit or GPU. Run it with
//! `cargo run --manifest-path tests/candle/Cargo.toml`.

use std::error::Error;

use cudarc::driver::{CudaContext, CudaSlice};
use half::bf16;
use pagepool::backing::cuda::Cuda;
use pagepool::{Config, Pool, TypedBuffer};

fn main() -> Result<(), Box<dyn Error>> {
    // The context and the stream are the other crate's, and so is the type of the elements.
    let context = CudaContext::new(0)?;
    let queue = context.new_stream()?;
    let values = [1.0, 2.0, 3.0].map(bf16::from_f32);

    let pool = Pool::new(Cuda::on_context(context)?, &Config::default())?;
    let stream = pool.stream(&queue)?;
    let input = TypedBuffer::from_slice(&pool, &values, &stream)?;
    let mut output = TypedBuffer::zeroed(&pool, 2, &stream)?;
    queue.memcpy_dtod(&input.slice(1..)?, &mut output)?;

    let seen = output.lend(|slice: &CudaSlice<bf16>| queue.clone_dtoh(slice))??;
    assert_eq!(seen, values[1..]);
    println!("pagepool works with cudarc linked as candle links it");
    Ok(())
}
