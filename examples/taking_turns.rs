//! Two models take turns in memory that holds only one: `cargo run --example taking_turns`.

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use pagepool::backing::cuda::Cuda;
use pagepool::{Config, Pool, Region, RegionOptions, Size, Stream, TypedBuffer};

const WEIGHTS: usize = 64 << 20;
const MODEL_BYTES: usize = WEIGHTS * size_of::<u32>();

struct Model {
    region: Region<Cuda>,
    weights: TypedBuffer<u32>,
    /// What the weights should be.
    expected: Vec<u32>,
}

impl Model {
    /// A model that is paused.
    fn load(
        pool: &Pool<Cuda>,
        stream: &Stream<Cuda>,
        name: &str,
        seed: u32,
    ) -> pagepool::Result<Self> {
        let region = pool.region(name, RegionOptions::default())?;
        let expected: Vec<_> = (0..WEIGHTS as u32).map(|n| n.wrapping_mul(seed)).collect();
        let weights = TypedBuffer::from_slice(pool, &expected, &stream.in_region(&region)?)?;
        let mut model = Self { region, weights, expected };
        model.pause().map(|()| model)
    }

    fn pause(&mut self) -> pagepool::Result<()> {
        // SAFETY: the weights are all that the region has, and no graph or address refers to them.
        // The mutable borrow shows that no use of them is under way.
        unsafe { self.region.pause() }
    }

    /// Stands in for a training step: it swaps the halves of the weights, through scratch memory.
    fn step(&mut self, pool: &Pool<Cuda>, stream: &Stream<Cuda>) -> Result<(), Box<dyn Error>> {
        let (queue, half) = (stream.queue().stream(), WEIGHTS / 2);
        let mut scratch = TypedBuffer::zeroed(pool, half, stream)?;
        let (mut front, mut back) = self.weights.split_at_mut(half)?;
        queue.memcpy_dtod(&front, &mut scratch)?;
        queue.memcpy_dtod(&back, &mut front)?;
        queue.memcpy_dtod(&scratch, &mut back)?;
        self.expected.rotate_left(half);
        Ok(())
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let mut config = Config::default();
    // Room for one model and its scratch memory, but not for two models.
    config.limit = Some(Size::Bytes(MODEL_BYTES * 7 / 4));
    let pool = Pool::new(Cuda::new(0)?, &config)?;
    let stream = pool.stream(&pool.backing().context().new_stream()?)?;
    pool.set_keep_backups(true)?;
    let mut models =
        [Model::load(&pool, &stream, "teacher", 3)?, Model::load(&pool, &stream, "student", 5)?];

    for round in 1..=3 {
        for model in &mut models {
            let start = Instant::now();
            model.region.resume()?;
            let resume_time = start.elapsed();
            model.step(&pool, &stream)?;
            if model.weights.to_vec()? != model.expected {
                return Err("the weights are wrong".into());
            }
            model.pause()?;
            println!(
                "round {round}: {} is right, and resumed in {resume_time:.1?}",
                model.region.name()
            );
        }
    }
    // A paused buffer gives an error, and no access to its memory.
    println!("{}", models[0].weights.to_vec().err().ok_or("paused weights were read")?);
    println!("{}", pool.stats());
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
