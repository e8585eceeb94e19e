//! What one process reads from another: tickets, requests and answers.

use crate::backing::cuda::processes::ticket::Ticket;
use crate::backing::cuda::processes::wire::{self, Layout, Request};

/// Each is refused, or is the one way to write what it was read as.
pub fn socket(bytes: &[u8]) {
    for ticket in [bytes.to_vec(), [b"\x7fpagepool\x02", bytes].concat()] {
        assert!(Ticket::from_bytes(&ticket).ok().is_none_or(|read| read.to_bytes() == ticket));
    }
    let mut rest = bytes;
    while let (before, Ok(request)) = (rest, Request::read(&mut rest)) {
        assert_eq!(request.to_bytes(), before[..Request::BYTES]);
    }
    let Ok(Ok(numbers)) = wire::read_answer(bytes) else { return };
    assert_eq!(
        wire::read_answer(&wire::answer_to_bytes(&Ok(numbers.clone()))[..]).unwrap(),
        Ok(numbers.clone())
    );
    // A receiver maps by these, so no gap, overlap or overflow may get through.
    if let Some(Layout { buffer, pieces }) = Layout::from_numbers(&numbers) {
        let (start, end) = (pieces[0].addresses.start, pieces[pieces.len() - 1].addresses.end);
        let sizes = pieces.iter().map(|piece| piece.addresses.end - piece.addresses.start);
        assert_eq!(sizes.sum::<u64>(), end - start);
        assert!(start <= buffer.start && buffer.start < buffer.end && buffer.end <= end);
        assert!(end.checked_next_multiple_of(1 << 40).is_some());
    }
}
