//! Chooses the pools of positions that sparse attention sees.
//!
//! For each position the cache holds the normed key, the pooling logits, and room for a pooled key, which the last
//! position of each pool fills. All are f32: a choice cannot be nearly right.

use assay_graph::Indexer;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::{THREADS, WARPS};
use crate::emit::{Kernel, expand};
use crate::math::{MASKED, across_group, begin, lane, thread, warp, warp_sum};
use crate::table::{self, PAGE};

/// The passes before `Select`, in order. The word of the last is the length of a row of `scores`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Indexing {
    Store(Indexer),
    Pool(Indexer),
    Score(Indexer),
}

/// Groups that share the scoring of one row.
const SCORERS: usize = 32;

impl Indexing {
    /// Floats in the cache for each position.
    pub fn cached(spec: Indexer) -> usize {
        3 * spec.size
    }

    pub fn groups(self, rows: usize) -> [usize; 3] {
        [if matches!(self, Self::Score(_)) { SCORERS } else { 1 }, rows, 1]
    }
}

impl Kernel for Indexing {
    fn name(&self) -> &'static str {
        match self {
            Self::Store(_) => "indexer_store",
            Self::Pool(_) => "indexer_pool",
            Self::Score(_) => "indexer_score",
        }
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        match *self {
            Self::Store(spec) => expand!(builder, store, [table, x, gains, cache], [], spec),
            Self::Pool(spec) => expand!(builder, pool, [table, cache], [], spec),
            Self::Score(spec) => expand!(builder, score, [table, x, cache, scores], [most], spec),
        }
    }
}

#[cube]
fn entry(table: &[u32], row: usize, position: usize, #[comptime] spec: Indexer) -> usize {
    (table::page(table, row, position) * PAGE + position % PAGE) * comptime!(Indexing::cached(spec))
}

#[cube]
fn store(table: &[u32], x: &[f32], gains: &[f32], cache: &mut [f32], #[comptime] spec: Indexer) {
    begin();
    let row = CUBE_POS_Y as usize;
    let position = table::position(table, row);
    let key = row * comptime!(spec.key_start() + 2 * spec.size) + comptime!(spec.key_start());
    let mut sum = 0f32;
    for i in range_stepped(thread(), spec.size, THREADS) {
        sum += x[key + i];
    }
    let mean = across_group(sum, false, THREADS) / comptime!(spec.size as f32);
    let mut squares = 0f32;
    for i in range_stepped(thread(), spec.size, THREADS) {
        squares = fma(x[key + i] - mean, x[key + i] - mean, squares);
    }
    let deviation =
        (across_group(squares, false, THREADS) / comptime!(spec.size as f32) + comptime!(Indexer::EPS)).sqrt();
    let at = entry(table, row, position, spec);
    for i in range_stepped(thread(), spec.size, THREADS) {
        cache[at + i] = fma((x[key + i] - mean) / deviation, gains[i], gains[spec.size + i]);
        cache[at + spec.size + i] = x[key + spec.size + i] + gains[(2 + position % spec.pool) * spec.size + i];
    }
}

#[cube]
fn pool(table: &[u32], cache: &mut [f32], #[comptime] spec: Indexer) {
    begin();
    let row = CUBE_POS_Y as usize;
    let last = table::position(table, row);
    if (last + 1) % spec.pool == 0 {
        for i in range_stepped(thread(), spec.size, THREADS) {
            let mut top = MASKED.runtime();
            for position in last + 1 - spec.pool..last + 1 {
                top = top.max(cache[entry(table, row, position, spec) + spec.size + i]);
            }
            let mut sum = 0f32;
            let mut total = 0f32;
            for position in last + 1 - spec.pool..last + 1 {
                let at = entry(table, row, position, spec) + i;
                let share = (cache[at + spec.size] - top).exp();
                sum = fma(share, cache[at], sum);
                total += share;
            }
            cache[entry(table, row, last, spec) + 2 * spec.size + i] = sum / total;
        }
    }
}

/// A warp scores one pool at a time, with a head on each lane.
#[cube]
fn score(table: &[u32], x: &[f32], cache: &[f32], scores: &mut [f32], most: usize, #[comptime] spec: Indexer) {
    begin();
    let row = CUBE_POS_Y as usize;
    let start = row * comptime!(spec.key_start() + 2 * spec.size);
    let finished = (table::position(table, row) + 1) / spec.pool;
    // With room for every pool, there is nothing to decide.
    let scored = select(finished > spec.chosen, finished, 0);
    for number in range_stepped(CUBE_POS_X as usize * WARPS + warp(), scored, comptime!(SCORERS * WARPS)) {
        let key = entry(table, row, (number + 1) * spec.pool - 1, spec) + 2 * spec.size;
        let mut sum = 0f32;
        for head in range_stepped(lane(), spec.heads, 32usize) {
            let mut dot = 0f32;
            for i in 0..spec.size {
                dot = fma(x[start + head * spec.size + i], cache[key + i], dot);
            }
            sum = fma(x[start + comptime!(spec.heads * spec.size) + head], dot.max(0.0), sum);
        }
        sum = warp_sum::<f32>(sum);
        if lane() == 0 {
            scores[row * most + number] = sum;
        }
    }
}

/// Writes the numbers of a row's best pools in rising order, then -1s. A group is one warp, and takes one row. Its
/// words are the positions in a pool, the pools to choose, and the length of a row of `scores`.
#[derive(Clone, Copy, Debug)]
pub struct Select;

impl Kernel for Select {
    fn name(&self) -> &'static str {
        "indexer_select"
    }

    fn threads(&self) -> usize {
        32
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, select_best, [table, scores, out], [pool, chosen, most], 32);
    }
}

/// A number that sorts as the score does. Both zeros get the same one.
#[cube]
fn order(score: f32) -> u32 {
    let bits = u32::reinterpret(score);
    select(bits >> 31 == 1, 0x8000_0000 - (bits & 0x7fff_ffff), 0x8000_0000 + bits)
}

#[cube]
fn count_from(scores: &[f32], start: usize, len: usize, least: u32) -> u32 {
    let mut count = 0u32;
    for i in range_stepped(lane(), len, 32usize) {
        count += u32::cast_from(order(scores[start + i]) >= least);
    }
    warp_sum::<u32>(count)
}

#[cube]
fn select_best(
    table: &[u32],
    scores: &[f32],
    out: &mut [f32],
    pool: usize,
    chosen: usize,
    most: usize,
    #[comptime] lanes: usize,
) {
    begin();
    let row = CUBE_POS_X as usize;
    let finished = (table::position(table, row) + 1) / pool;
    if finished <= chosen {
        for i in range_stepped(lane(), chosen, lanes) {
            out[row * chosen + i] = select(i < finished, f32::cast_from(i), -1.0);
        }
    } else {
        // The worst score that is chosen, found bit by bit.
        let mut worst = 0u32;
        for bit in 0..32u32 {
            let tried = worst | (0x8000_0000 >> bit);
            worst = select(count_from(scores, row * most, finished, tried) >= chosen as u32, tried, worst);
        }
        let ties_wanted =
            chosen as u32 - count_from(scores, row * most, finished, worst.min(0xffff_fffe) + 1).min(chosen as u32);
        let mut ties = 0u32;
        let mut written = 0u32;
        for first in range_stepped(0usize, finished, lanes) {
            let number = first + lane();
            let own = order(scores[row * most + number.min(finished - 1)]);
            let tie = u32::cast_from(number < finished && own == worst);
            let tie_fits = ties + plane_exclusive_sum(tie) < ties_wanted;
            let taken = u32::cast_from((number < finished && own > worst) || (tie == 1 && tie_fits));
            let at = written + plane_exclusive_sum(taken);
            if taken == 1 {
                out[row * chosen + at as usize] = f32::cast_from(number);
            }
            ties += warp_sum::<u32>(tie);
            written += warp_sum::<u32>(taken);
        }
    }
}
