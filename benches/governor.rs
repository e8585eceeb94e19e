//! Draws docs/governor.svg: the governor at work on the simulated device, for a program whose
//! shapes are fixed, then vary, and then are fixed again.

use std::error::Error;
use std::fmt::Write;
use std::time::Duration;

use pagepool::backing::sim::SimDevice;
use pagepool::{Config, Pool};

use self::random::Random;

#[expect(dead_code, reason = "the scorecard uses the rest")]
#[path = "scorecard/random.rs"]
mod random;

const FILE: &str = "docs/governor.svg";
const MIB: usize = 1 << 20;
const STEP: Duration = Duration::from_millis(5);
/// The steps of one point in the plot, the points of one phase, and the three phases.
const STEPS: usize = 50;
const POINTS: usize = 40;
const PHASES: [(&str, bool); 3] =
    [("fixed shapes", false), ("shapes vary", true), ("fixed again", false)];

const LEFT: f64 = 60.0;
const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 110.0;

/// In percent: reserved bytes above the peak of live ones, and the driver's share of the time.
struct Point {
    waste: f64,
    driver: f64,
}

fn run(config: &Config) -> Result<Vec<Point>, Box<dyn Error>> {
    let device = SimDevice::default();
    let pool = Pool::new(device.clone(), config)?;
    let stream = pool.stream(device.new_stream())?;
    let mut random = Random::new(1);
    let _weights = pool.allocate(4096 * MIB, &stream)?;
    let mut points = Vec::new();
    for (_, varies) in PHASES.into_iter().flat_map(|phase| [phase; POINTS]) {
        let before = device.driver_time();
        for _ in 0..STEPS {
            device.advance_clock(STEP);
            // Each layer keeps an output and drops a temporary. The two always make the same sum.
            let mut outputs = Vec::new();
            for _ in 0..12 {
                let shift = if varies { random.number(0..150) * MIB } else { 0 };
                let temporaries = [200 * MIB + shift, 200 * MIB - shift].map(|bytes| {
                    let temporary = pool.allocate(bytes, &stream);
                    outputs.push(pool.allocate(bytes / 4, &stream));
                    temporary
                });
                temporaries.into_iter().try_for_each(|temporary| temporary.map(drop))?;
            }
            outputs.into_iter().try_for_each(|output| output.map(drop))?;
            // Small tensors, whose count brings the sweeps on.
            (0..100).try_for_each(|_| pool.allocate(1024, &stream).map(drop))?;
            device.synchronize();
        }
        let usage = pool.stats().total;
        let time = device.driver_time() - before;
        points.push(Point {
            waste: 100.0 * (usage.reserved.now as f64 / usage.live.peak as f64 - 1.0),
            driver: 100.0 * time.div_duration_f64(STEP * STEPS as u32),
        });
    }
    Ok(points)
}

/// One curve under its title, with a dashed line at `mark`.
fn panel(title: &str, top: f64, values: &[f64], mark: f64) -> Result<String, std::fmt::Error> {
    let most = values.iter().copied().fold(mark, f64::max).ceil();
    let y = |value: f64| top + HEIGHT * (1.0 - value.max(0.0) / most);
    let mut svg =
        format!(r#"<text x="{LEFT}" y="{}" font-weight="bold">{title}</text>"#, top - 8.0);
    for (value, dashes) in [(most, "1 4"), (mark, "6 4")] {
        let (y, x) = (y(value), LEFT - 6.0);
        write!(svg, r#"<text x="{x}" y="{:.0}" text-anchor="end">{value}%</text>"#, y + 4.0)?;
        write!(
            svg,
            r#"<path d="M{LEFT} {y:.1}h{WIDTH}" stroke="gray" stroke-dasharray="{dashes}"/>"#
        )?;
    }
    write!(svg, r#"<path d="M{LEFT} {top}v{HEIGHT}h{WIDTH}" fill="none" stroke="gray"/>"#)?;
    write!(svg, r#"<polyline fill="none" stroke="steelblue" stroke-width="2" points=""#)?;
    for (index, value) in values.iter().enumerate() {
        write!(svg, "{:.1},{:.1} ", LEFT + WIDTH * index as f64 / values.len() as f64, y(*value))?;
    }
    Ok(svg + "\"/>\n")
}

fn main() -> Result<(), Box<dyn Error>> {
    // `cargo test` leaves this flag out, and must change no file.
    if !std::env::args_os().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let config = Config::default();
    let (waste, driver): (Vec<_>, Vec<_>) =
        run(&config)?.into_iter().map(|point| (point.waste, point.driver)).unzip();
    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 320" font-family="sans-serif" font-size="13">
<rect width="720" height="320" fill="white"/>
"#,
    );
    svg += &panel("Reserved above the peak; dashed: the least allowance", 26.0, &waste, 1.0)?;
    let goal = 100.0 * config.max_move_time;
    svg += &panel("Time in the driver; dashed: the goal", 176.0, &driver, goal)?;
    let seconds = (STEP * (STEPS * POINTS) as u32).as_secs();
    for (index, (name, _)) in PHASES.iter().enumerate() {
        let x = LEFT + WIDTH * (index as f64 + 0.5) / PHASES.len() as f64;
        writeln!(
            svg,
            r#"<text x="{x:.0}" y="308" text-anchor="middle">{seconds} s: {name}</text>"#
        )?;
    }
    std::fs::write(FILE, svg + "</svg>\n")?;
    println!("wrote {FILE}");
    Ok(())
}
