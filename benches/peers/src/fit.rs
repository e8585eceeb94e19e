//! The smallest cap that each trace survives, through PyTorch's allocator interface.

use crate::Result;
use crate::cuda_peers::{self, EXPANDABLE, PeerRun, THROUGH_PYTORCH};
use crate::events::Events;
use crate::passes::Contender;
use crate::tables::{geometric_mean, print_head};

/// Caps are whole numbers of these parts of the live peak.
const PARTS: usize = 1000;

/// Over the live peak. Fitting is not strictly monotonic, so a smaller cap may happen to fit too.
fn smallest_cap(run: &mut PeerRun, live: usize) -> Result<f64> {
    let mut fits = |spare: usize| run.fits(live + live / PARTS * spare);
    let (mut too_few, mut enough) = (0, 16);
    while !fits(enough)? {
        (too_few, enough) = (enough, 2 * enough);
    }
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        if fits(middle)? { enough = middle } else { too_few = middle }
    }
    Ok(1.0 + enough as f64 / PARTS as f64)
}

fn print_row(label: &str, ratios: impl Iterator<Item = f64>) {
    let cells: Vec<_> = ratios.map(|ratio| format!("{ratio:.3}")).collect();
    println!("| {label} | {} |", cells.join(" | "));
}

pub fn compare(traces: &[Events]) -> Result<()> {
    let mut peers = cuda_peers::prepare(|name| [THROUGH_PYTORCH, EXPANDABLE].contains(&name))?;
    let names: Vec<_> = peers.iter().map(Contender::name).collect();
    print_head("The smallest cap over the live peak", "Trace", &names);
    let mut columns = vec![Vec::new(); peers.len()];
    for (index, events) in traces.iter().enumerate() {
        for (peer, column) in peers.iter_mut().zip(&mut columns) {
            column.push(smallest_cap(&mut peer.load(events)?, events.peak_live)?);
        }
        print_row(&events.name, columns.iter().map(|column| column[index]));
    }
    print_row("Geometric mean", columns.iter().map(|column| geometric_mean(column)));
    Ok(())
}
