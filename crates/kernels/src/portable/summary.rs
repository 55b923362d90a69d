//! Reduces a row of logits to what the host needs to draw a token, so that the row itself stays on the device.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::WARPS;
use crate::emit::{Kernel, expand};
use crate::math::{begin, lane, largest_word, warp, warp_max, warp_sum};
use crate::table::ENTRY;

const BEST: usize = Summary::BEST;
const WORDS: usize = Summary::WORDS;
const LOWEST: f32 = -3.4e38;

/// Deals a row's tokens into parts, four at a time. For each part it writes: the `BEST` best logits; their tokens
/// (`u32::MAX` where there are too few); the mass of the part over that of its best token, or NaN if a logit is not
/// finite; and, if the want has a key, the best logit plus noise, its token and its logit.
///
/// A want's entry is its row, the bits of one over its temperature, and its noise key, or zeros for no noise.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub vocabulary: usize,
}

impl Summary {
    /// With 4, one draw in 25 from the best 40 tokens would need the whole row.
    pub const BEST: usize = 6;
    pub const WORDS: usize = 2 * BEST + 4;

    pub fn parts(self) -> usize {
        self.vocabulary.div_ceil(32).next_multiple_of(WARPS).min(128)
    }

    pub fn groups(self, wants: usize) -> [usize; 3] {
        [self.parts() / WARPS, wants, 1]
    }
}

impl Kernel for Summary {
    fn name(&self) -> &'static str {
        "sample_summary"
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, summarize, [wants, logits, out], [], *self);
    }
}

#[cube]
fn mix(bits: u32) -> u32 {
    let once = (bits ^ (bits >> 16)) * 0x7feb_352du32;
    let twice = (once ^ (once >> 15)) * 0x846c_a68bu32;
    twice ^ (twice >> 16)
}

/// The noise of `assay_graph::sample`.
#[cube]
fn gumbel(first: u32, second: u32, token: u32) -> f32 {
    let uniform = (f32::cast_from(mix(mix(token ^ first) + second) >> 9) + 0.5) / 8_388_608.0;
    -(-uniform.ln()).ln()
}

#[cube]
fn token_of(part: usize, turn: usize, #[comptime] parts: usize) -> usize {
    ((turn * 8 + lane() / 4) * parts + part) * 4 + lane() % 4
}

/// The lowest token among the lanes that hold `best`.
#[cube]
fn winner(value: f32, best: f32, token: u32) -> u32 {
    !largest_word(select(value == best, !token, 0u32))
}

#[cube]
fn summarize(wants: &[u32], logits: &[f32], out: &mut [u32], #[comptime] spec: Summary) {
    begin();
    let parts = comptime!(spec.parts());
    let turns = comptime!(spec.vocabulary.div_ceil(parts * 32));
    let want = CUBE_POS_Y as usize;
    let part = CUBE_POS_X as usize * WARPS + warp();
    let start = want * spec.vocabulary;
    let coldness = f32::reinterpret(wants[want * ENTRY + 1]);
    let (first_key, second_key) = (wants[want * ENTRY + 2], wants[want * ENTRY + 3]);

    let mut values = Array::<f32>::new(turns);
    let mut exponents = 0u32;
    #[unroll]
    for turn in 0..turns {
        let token = token_of(part, turn.runtime(), parts);
        let logit = logits[start + token.min(comptime!(spec.vocabulary - 1))];
        exponents = exponents.max(u32::reinterpret(logit) & 0x7f80_0000);
        values[turn] = select(token < spec.vocabulary, logit, LOWEST);
    }

    // Lane `i` keeps word `i`, so that the part is one write.
    let mut word = 0u32;
    #[unroll]
    for rank in 0..BEST {
        let mut value = LOWEST.runtime();
        let mut token = 0xffff_ffffu32;
        #[unroll]
        for turn in 0..turns {
            token = select(values[turn] > value, token_of(part, turn.runtime(), parts) as u32, token);
            value = value.max(values[turn]);
        }
        let best = warp_max(value);
        let chosen = winner(value, best, token);
        word = select(lane() == rank, u32::reinterpret(best), select(lane() == BEST + rank, chosen, word));
        if comptime!(rank == 0) {
            let mut mass = 0f32;
            #[unroll]
            for turn in 0..turns {
                mass += select(values[turn] > LOWEST, ((values[turn] - best) * coldness).exp(), 0.0);
            }
            let total = u32::reinterpret(warp_sum::<f32>(mass));
            word =
                select(lane() == 2 * BEST, select(largest_word(exponents) == 0x7f80_0000, 0x7fc0_0000u32, total), word);
        }
        #[unroll]
        for turn in 0..turns {
            values[turn] = select(token_of(part, turn.runtime(), parts) as u32 == chosen, LOWEST, values[turn]);
        }
    }

    if (first_key | second_key) != 0 {
        let mut score = LOWEST.runtime();
        let mut token = 0xffff_ffffu32;
        let mut kept = LOWEST.runtime();
        for turn in 0..turns {
            let own = token_of(part, turn, parts);
            let logit = logits[start + own.min(comptime!(spec.vocabulary - 1))];
            let noisy = fma(logit, coldness, gumbel(first_key, second_key, own as u32));
            if own < spec.vocabulary && noisy > score {
                score = noisy;
                token = own as u32;
                kept = logit;
            }
        }
        let best = warp_max(score);
        let chosen = winner(score, best, token);
        let logit = warp_max(select(token == chosen, kept, LOWEST));
        word = select(lane() == 2 * BEST + 1, u32::reinterpret(best), word);
        word = select(lane() == 2 * BEST + 2, chosen, select(lane() == 2 * BEST + 3, u32::reinterpret(logit), word));
    }
    if lane() < WORDS {
        out[(want * parts + part) * WORDS + lane()] = word;
    }
}
