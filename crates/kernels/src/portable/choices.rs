//! The small ops that steer a row: the choice of its experts, and the coefficients of a hyper-connection.
//! A group is one warp. Unless its kernel says otherwise, it takes one row.

use assay_graph::{Routing, Scoring};
use cubecl::prelude::*;
use cubecl_core as cubecl;

use crate::activation::sigmoid;
use crate::emit::{Kernel, expand};
use crate::math::{MASKED, await_earlier, begin, lane, largest_word, release_next, sortable, warp_max, warp_sum};

/// Chooses at most 32 of `experts`, which fall into at most 32 groups.
#[derive(Clone, Copy, Debug)]
pub struct Router {
    pub experts: usize,
    pub routing: Routing,
}

impl Kernel for Router {
    fn name(&self) -> &'static str {
        "router_rows"
    }

    fn threads(&self) -> usize {
        32
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, router, [logits, table, out], [], self.experts, self.routing);
    }
}

/// How many of the first `count` lanes hold a higher value, or the same one and come first.
#[cube]
fn place(value: f32, #[comptime] count: usize) -> usize {
    let mut ahead = 0usize;
    for other in 0..count {
        let theirs = plane_shuffle(value, other as u32);
        ahead += usize::cast_from(theirs > value || (theirs == value && other < lane()));
    }
    ahead
}

#[cube]
fn router(logits: &[f32], table: &[f32], out: &mut [f32], #[comptime] experts: usize, #[comptime] spec: Routing) {
    release_next();
    let row = CUBE_POS_X as usize;
    let mut scores = Shared::<[f32]>::new_slice(experts);
    let mut ranks = Shared::<[f32]>::new_slice(experts);
    let mut gains = Shared::<[f32]>::new_slice(experts);
    let softmax = comptime!(spec.scoring == Scoring::Softmax);
    // A lane has experts `lane`, `lane + 32` and so on.
    let owned = comptime!(experts.div_ceil(32));
    let last = comptime!(experts - 1);
    let mut biases = Array::<f32>::new(owned);
    #[unroll]
    for j in 0..owned {
        let i = lane() + 32 * j;
        biases[j] = table[i.min(last)];
        if i < experts {
            gains[i] = table[experts + i];
        }
    }
    await_earlier();

    let mut own = Array::<f32>::new(owned);
    let mut top = MASKED.runtime();
    #[unroll]
    for j in 0..owned {
        own[j] = logits[row * experts + (lane() + 32 * j).min(last)];
        top = top.max(own[j]);
    }
    top = warp_max(top);
    let mut sum = 0f32;
    #[unroll]
    for j in 0..owned {
        own[j] = if softmax { (own[j] - top).exp() } else { sigmoid(own[j]) };
        sum += select(lane() + 32 * j < experts, own[j], 0.0);
    }
    sum = warp_sum::<f32>(sum);
    #[unroll]
    for j in 0..owned {
        let (i, score) = (lane() + 32 * j, if softmax { own[j] / sum } else { own[j] });
        if i < experts {
            scores[i] = score;
            ranks[i] = score + biases[j];
        }
    }
    sync_plane();

    if comptime!(spec.kept_groups < spec.groups) {
        let size = comptime!(experts / spec.groups);
        let start = lane().min(comptime!(spec.groups - 1)) * size;
        let mut best = MASKED.runtime();
        let mut second = MASKED.runtime();
        for i in 0..size {
            second = second.max(best.min(ranks[start + i]));
            best = best.max(ranks[start + i]);
        }
        let dropped = place(if comptime!(size > 1) { best + second } else { best }, spec.groups) >= spec.kept_groups;
        sync_plane();
        if dropped && lane() < spec.groups {
            for i in 0..size {
                ranks[start + i] = MASKED;
            }
        }
        sync_plane();
    }

    // Lane `turn` keeps the expert that wins that turn. Even among NaNs the id is a valid one.
    let mut keys = Array::<u32>::new(owned);
    #[unroll]
    for j in 0..owned {
        keys[j] = select(lane() + 32 * j < experts, sortable(ranks[(lane() + 32 * j).min(last)] + 0.0).max(1u32), 0u32);
    }
    let mut chosen = 0usize;
    for turn in 0..spec.used {
        let mut best = 0u32;
        let mut id = 0usize;
        #[unroll]
        for j in 0..owned {
            id = select(keys[j] > best, lane() + 32 * j, id);
            best = best.max(keys[j]);
        }
        let winner = last - largest_word(select(best == largest_word(best), last - id, 0usize) as u32) as usize;
        #[unroll]
        for j in 0..owned {
            keys[j] = select(lane() + 32 * j == winner, 0u32, keys[j]);
        }
        chosen = select(turn == lane(), winner, chosen);
    }
    let score = select(lane() < spec.used, scores[chosen], 0.0);
    let total = if spec.renormalize { warp_sum::<f32>(score) + 1e-20 } else { 1f32.runtime() };
    let at = row * comptime!(2 * spec.used) + place(-f32::cast_from(chosen), spec.used);
    if lane() < spec.used {
        out[at] = f32::cast_from(chosen);
        // A NaN among the logits spoils the shares, and is not just passed over.
        out[at + spec.used] = select(sum.is_nan(), sum, score / total * gains[chosen]);
    }
}

/// A lane holds one cell of the matrix, so there are at most five streams.
#[derive(Clone, Copy, Debug)]
pub struct Sinkhorn(pub assay_graph::Sinkhorn);

impl Kernel for Sinkhorn {
    fn name(&self) -> &'static str {
        "hyper_connection_sinkhorn"
    }

    fn threads(&self) -> usize {
        32
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, sinkhorn, [logits, table, out], [], *self);
    }
}

/// The sum of the values of `count` lanes, `step` apart.
#[cube]
fn line_sum(value: f32, first: usize, #[comptime] step: usize, #[comptime] count: usize) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for i in 0..count {
        sum += plane_shuffle(value, (first + i * step) as u32);
    }
    sum
}

#[cube]
fn sinkhorn(logits: &[f32], table: &[f32], out: &mut [f32], #[comptime] spec: Sinkhorn) {
    begin();
    let n = comptime!(spec.0.streams);
    let eps = comptime!(spec.0.eps);
    let width = comptime!(n * (n + 2));
    let start = CUBE_POS_X as usize * width;
    if lane() < 2 * n {
        let gate = sigmoid(fma(logits[start + lane()], table[lane()], table[width + lane()]));
        out[start + lane()] = select(lane() < n, gate + eps, 2.0 * gate);
    }

    let cell = lane().min(comptime!(n * n - 1));
    let (row, column, at) = (cell / n * n, cell % n, 2 * n + cell);
    let logit = fma(logits[start + at], table[at], table[width + at]);
    let mut top = logit;
    #[unroll]
    for i in 0..n {
        top = top.max(plane_shuffle(logit, (row + i) as u32));
    }
    let mut share = (logit - top).exp();
    share = share / line_sum(share, row, 1usize, n) + eps;
    for step in 0..comptime!(spec.0.steps) {
        if step > 0 {
            share /= line_sum(share, row, 1usize, n) + eps;
        }
        share /= line_sum(share, column, n, n) + eps;
    }
    if lane() == cell {
        out[start + at] = share;
    }
}

/// Sorts a step's slots, `used` to a row, by their expert. A group takes one expert. It writes the length of the
/// expert's list and then the list, in room for one more number than there are rows.
#[derive(Clone, Copy, Debug)]
pub struct Lists {
    pub used: usize,
}

impl Kernel for Lists {
    fn name(&self) -> &'static str {
        "experts_lists"
    }

    fn threads(&self) -> usize {
        32
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, lists, [routes, out], [rows], self.used);
    }
}

#[cube]
fn lists(routes: &[f32], out: &mut [f32], rows: usize, #[comptime] used: usize) {
    begin();
    let start = CUBE_POS_X as usize * (rows + 1);
    let mut len = 0u32;
    for top in range_stepped(0usize, rows, 32usize) {
        let row = top + lane();
        let mut found = used.runtime();
        for slot in 0..used {
            found = select(routes[row.min(rows - 1) * 2 * used + slot] == f32::cast_from(CUBE_POS_X), slot, found);
        }
        let listed = u32::cast_from(row < rows && found < used);
        let at = len + plane_exclusive_sum(listed);
        if listed == 1 {
            out[start + 1 + at as usize] = f32::cast_from(row * used + found);
        }
        len += warp_sum::<u32>(listed);
    }
    if lane() == 0 {
        out[start] = f32::cast_from(len);
    }
}
