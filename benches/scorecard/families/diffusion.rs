//! An image server. Each step is one request: a U-Net denoises it, and a decoder with far larger
//! tensors ends it. Resolution, batch and adapter change every few requests.

use crate::random::Random;
use crate::script::{KIB, MIB, Script};

const RESOLUTIONS: [(usize, usize); 7] =
    [(512, 512), (768, 768), (1024, 1024), (832, 1216), (1344, 768), (1152, 896), (1536, 1024)];

pub fn run(script: &mut Script, random: &mut Random) {
    let channels = random.pick(&[256, 320, 384]);
    for _ in 0..700 {
        script.take(random.pick(&[1, 4, 8, 16, 32, 72]) * channels * channels * 2);
    }
    let mut adapter = Vec::new();
    let mut pixels = 0;
    for request in 0..80 {
        if request == 0 || random.one_in(3) {
            let (width, height) = random.pick(&RESOLUTIONS);
            pixels = random.pick(&[1, 1, 2, 4]) * width * height;
        }
        if random.one_in(6) {
            let rank = random.pick(&[8, 32, 128]);
            script.free(adapter);
            adapter =
                script.take_all([1, 2, 4, 16].repeat(40).iter().map(|n| 2 * n * channels * rank));
        }
        let prompt = script.take(616 * KIB);
        // A latent has one position for 8 x 8 pixels, and four channels of 32 bits.
        let positions = pixels / 64;
        let mut latent = script.take(16 * positions);
        for _ in 0..random.pick(&[12, 16, 20]) {
            // Guidance doubles the batch.
            denoise(script, 2 * positions * channels * 2);
            script.replace(&mut latent, 16 * positions);
        }
        decode(script, pixels);
        script.free([prompt, latent]);
        script.end_step();
    }
}

/// One pass of the U-Net, whose first feature map has `top` bytes. Each level halves that.
fn denoise(script: &mut Script, top: usize) {
    let mut skips = Vec::new();
    for level in [0, 0, 1, 1, 2, 2] {
        block(script, top >> level, level > 0);
        skips.push((level, script.take(top >> level)));
    }
    let mut features = script.take(top >> 2);
    for (level, skip) in skips.into_iter().rev() {
        script.replace(&mut features, 2 * (top >> level));
        script.free([skip]);
        block(script, top >> level, level > 0);
        script.replace(&mut features, top >> level);
    }
    script.free([features]);
}

fn block(script: &mut Script, map: usize, has_attention: bool) {
    script.touch([map, map + 4 * MIB]);
    if has_attention {
        script.touch([3 * map, map]);
        script.touch([8 * map, 4 * map]);
    }
}

fn decode(script: &mut Script, pixels: usize) {
    let mut features = script.take(pixels / 64 * 512 * 2);
    for (shrink, channels) in [(64, 512), (16, 512), (4, 256), (1, 128)] {
        let map = pixels / shrink * channels * 2;
        for _ in 0..3 {
            script.touch([2 * map, map]);
            script.replace(&mut features, map);
        }
    }
    script.replace(&mut features, 3 * 4 * pixels);
    script.free([features]);
}
