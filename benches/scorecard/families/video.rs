//! Live video on three streams: one decodes, one filters, one encodes. Each step is a frame of every
//! feed. Feeds of several resolutions come and go, and each holds frames for a while.

use std::collections::VecDeque;

use crate::random::Random;
use crate::script::{Buffer, MIB, Script};

const FILTER: usize = 0;
const DECODE: usize = 1;
const ENCODE: usize = 2;
const PIXELS: [usize; 6] =
    [854 * 480, 1280 * 720, 1920 * 1080, 1920 * 1080, 2560 * 1440, 3840 * 2160];

struct Feed {
    pixels: usize,
    frames_left: usize,
    /// The frames that the encoder looks at before it writes one.
    lookahead: usize,
    references: VecDeque<Buffer>,
    filtered: VecDeque<Buffer>,
}

pub fn run(script: &mut Script, random: &mut Random) {
    script.take_all((0..120).map(|_| random.magnitude(MIB / 16..32 * MIB)));
    let mut feeds: Vec<_> = (0..10).map(|_| Feed::new(random)).collect();
    for _ in 0..1100 {
        if feeds.len() < 16 && random.one_in(20) {
            feeds.push(Feed::new(random));
        }
        for feed in &mut feeds {
            feed.decode(script, random);
            feed.filter(script, random);
            feed.encode(script, random);
        }
        for ended in feeds.extract_if(.., |feed| feed.frames_left == 0) {
            script.free(ended.references);
            script.free(ended.filtered);
        }
        script.end_step();
    }
}

impl Feed {
    fn new(random: &mut Random) -> Self {
        Self {
            pixels: random.pick(&PIXELS),
            frames_left: random.magnitude(60..700),
            lookahead: random.pick(&[8, 20, 32]),
            references: VecDeque::new(),
            filtered: VecDeque::new(),
        }
    }

    fn decode(&mut self, script: &mut Script, random: &mut Random) {
        let packet = script.take_on(DECODE, self.packet_bytes(random));
        let frame = script.take_on(DECODE, self.pixels * 3 / 2);
        script.free([packet]);
        script.use_on(FILTER, &frame);
        self.references.push_back(frame);
        if self.references.len() > 4 {
            script.free(self.references.pop_front());
        }
    }

    fn filter(&mut self, script: &mut Script, random: &mut Random) {
        let rgb = script.take_on(FILTER, 6 * self.pixels);
        script.touch([32 * self.pixels, 16 * self.pixels]);
        // A second network runs on a crop of each object that the first has found.
        let crops = random.magnitude(1..40) * 224 * 224;
        script.touch([6 * crops, 32 * crops]);
        let frame = script.take_on(FILTER, 3 * self.pixels);
        script.free([rgb]);
        self.filtered.push_back(frame);
    }

    fn encode(&mut self, script: &mut Script, random: &mut Random) {
        self.frames_left -= 1;
        if self.filtered.len() > self.lookahead
            && let Some(frame) = self.filtered.pop_front()
        {
            script.use_on(ENCODE, &frame);
            let motion = script.take_on(ENCODE, self.pixels / 4);
            let packet = script.take_on(ENCODE, self.packet_bytes(random));
            script.free([frame, motion, packet]);
        }
    }

    fn packet_bytes(&self, random: &mut Random) -> usize {
        let is_key_frame = self.frames_left.is_multiple_of(60);
        random.scale(self.pixels, if is_key_frame { 0.08..0.16 } else { 0.004..0.03 })
    }
}
