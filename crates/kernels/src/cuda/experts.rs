//! Lets the ordinary products serve a mixture of experts, or a matrix for each head.
//!
//! Each choice of a row becomes a row of its own, in a block whose rows all chose one expert. Where a row lands varies
//! between runs, but no product's arithmetic depends on that.
//!
//! A block's entry is its expert, how many rows it holds, and the row of the step that each stands for. `places` gives
//! the row of each choice.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::finish::Product;
use super::operand::{Operand, column_at, half_at};
use super::ptx;
use crate::emit::{Kernel, expand};
use crate::math::{await_earlier, begin, lane, release_next, thread, warp, warp_sum};

const THREADS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Blocks {
    pub experts: usize,
    /// Choices that a row makes.
    pub used: usize,
    /// Rows in a block.
    pub size: usize,
    pub dealing: Dealing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dealing {
    /// By `Deal`.
    Sorted,
    /// The step is one row. Each choice is a block, and products read the routes.
    Alone,
    /// The experts are heads, each with its own part of every row. Blocks go through the heads for each `size` rows, and
    /// the product writes the step's own rows.
    Heads,
}

impl Blocks {
    /// The most blocks that `rows` rows can fill.
    pub fn most(self, rows: usize) -> usize {
        let choices = rows * self.used;
        match self.dealing {
            Dealing::Heads => self.experts * rows.div_ceil(self.size),
            _ => choices.min(self.experts + choices / self.size),
        }
    }

    /// Words in a block's entry.
    pub fn entry(self) -> usize {
        2 + self.size
    }
}

/// What a group of a product works on.
#[derive(CubeType)]
pub struct Block {
    pub expert: usize,
    pub weights: u64,
    /// The end of its rows.
    pub rows: usize,
}

/// Finds a group's block, and lets the next kernel start.
#[cube]
pub fn enter(weights: u64, blocks: u64, rows: usize, #[comptime] product: &Product) -> Block {
    if comptime!(product.routed.is_some()) {
        enter_routed(weights, blocks, rows, product)
    } else {
        release_next();
        Block { expert: 0usize.runtime(), weights, rows }
    }
}

/// A group whose block is empty stops here. The gate lets the next kernel start only once the blocks are known, so that
/// the down product, which is that kernel, can load its weights early.
#[cube]
fn enter_routed(weights: u64, blocks: u64, rows: usize, #[comptime] product: &Product) -> Block {
    let spec = comptime!(product.routed.expect("only routed products have blocks"));
    if comptime!(product.combine.is_gate()) {
        await_earlier();
    }
    release_next();
    let block = CUBE_POS_X as usize;
    let (expert, count) = if comptime!(spec.dealing == Dealing::Heads) {
        (block % spec.experts, (rows - block / spec.experts * spec.size).min(spec.size))
    } else if comptime!(spec.dealing == Dealing::Alone) {
        (valid_expert(f32::reinterpret(ptx::load_fresh(blocks + block as u64 * 4)), spec), 1usize.runtime())
    } else {
        let entry = blocks + (block * comptime!(spec.entry() * 4)) as u64;
        (ptx::load_fresh(entry) as usize, ptx::load_fresh(entry + 4) as usize)
    };
    if count == 0 {
        terminate!();
    }
    Block {
        expert,
        weights: weights + expert as u64 * comptime!(product.matrix.bytes() as u64),
        rows: block * spec.size + count,
    }
}

/// The row of a product's output that row `row` writes.
#[cube]
pub fn output_row(row: usize, #[comptime] routed: Option<Blocks>) -> usize {
    let heads = comptime!(routed.filter(|spec| spec.dealing == Dealing::Heads));
    if comptime!(heads.is_some()) {
        let spec = comptime!(heads.unwrap());
        let block = row / spec.size;
        (block / spec.experts * spec.size + row % spec.size) * spec.experts + block % spec.experts
    } else {
        row
    }
}

/// The row of a product's operand that row `row` reads. A routed gate and a product of heads read the step's own rows,
/// unless they were scattered.
#[cube]
pub fn input_row(blocks: u64, row: usize, #[comptime] product: &Product) -> usize {
    let routed = comptime!(product.routed.filter(|_| !product.input.stacked));
    if comptime!(routed.is_none() || !product.combine.is_gate()) {
        output_row(row, routed)
    } else if comptime!(routed.is_some_and(|spec| spec.dealing == Dealing::Alone)) {
        0usize.runtime()
    } else {
        ptx::load_fresh(blocks + (row + 2 * (CUBE_POS_X as usize + 1)) as u64 * 4) as usize
    }
}

/// It is a valid expert even if the routes are not.
#[cube]
fn valid_expert(id: f32, #[comptime] spec: Blocks) -> usize {
    usize::cast_from(id.max(0.0f32).min(comptime!(spec.experts as f32 - 1.0)))
}

#[cube]
fn expert_of(routes: &[f32], choice: usize, #[comptime] spec: Blocks) -> usize {
    valid_expert(routes[choice + choice / spec.used * spec.used], spec)
}

/// Fills `blocks` and `places`, in one group.
#[derive(Clone, Copy, Debug)]
pub struct Deal(pub Blocks);

impl Kernel for Deal {
    fn name(&self) -> &'static str {
        "experts_deal"
    }

    fn threads(&self) -> usize {
        4 * THREADS
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, deal, [routes, blocks, places], [choices, most], self.0);
    }
}

#[cube]
fn deal(routes: &[f32], blocks: &mut [u32], places: &mut [u32], choices: usize, most: usize, #[comptime] spec: Blocks) {
    begin();
    let threads = comptime!(4 * THREADS);
    let size = comptime!(spec.size as u32);
    let entry = comptime!(spec.entry());
    // Each expert's count, which then becomes its first block.
    let tally = ptx::shared(comptime!(spec.experts * 4));
    for expert in range_stepped(thread(), spec.experts, threads) {
        ptx::share_word(tally + expert as u32 * 4, 0u32);
    }
    sync_cube();
    for choice in range_stepped(thread(), choices, threads) {
        places[choice] = ptx::count_shared(tally + expert_of(routes, choice, spec) as u32 * 4);
    }
    sync_cube();
    if warp() == 0 {
        let mut used = 0u32;
        for first in range_stepped(0usize, spec.experts, 32usize) {
            let expert = first + lane();
            let mut count = 0u32;
            if expert < spec.experts {
                count = ptx::shared_word(tally + expert as u32 * 4);
            }
            let own = (count + size - 1) / size;
            let start = used + plane_exclusive_sum(own);
            used += warp_sum::<u32>(own);
            if expert < spec.experts {
                ptx::share_word(tally + expert as u32 * 4, start);
            }
            for i in 0..own {
                blocks[entry * (start + i) as usize] = expert as u32;
                blocks[entry * (start + i) as usize + 1] = (count - i * size).min(size);
            }
            sync_plane();
        }
        for block in range_stepped(used as usize + lane(), most, 32usize) {
            blocks[entry * block + 1] = 0;
        }
    }
    sync_cube();
    for choice in range_stepped(thread(), choices, threads) {
        let place = places[choice] + ptx::shared_word(tally + expert_of(routes, choice, spec) as u32 * 4) * size;
        places[choice] = place;
        blocks[(place + 2 * (place / size + 1)) as usize] = (choice / spec.used) as u32;
    }
}

#[cube]
fn place_of(places: &[u32], choice: usize, #[comptime] spec: Blocks) -> usize {
    if comptime!(spec.dealing == Dealing::Heads) {
        let row = choice / spec.used;
        (row / spec.size * spec.used + choice % spec.used) * spec.size + row % spec.size
    } else if comptime!(spec.dealing == Dealing::Alone) {
        choice * spec.size
    } else {
        places[choice] as usize
    }
}

/// Copies each choice's row to its place in a stacked operand. One group a choice.
#[derive(Clone, Copy, Debug)]
pub struct Scatter(pub Blocks, pub Operand);

impl Kernel for Scatter {
    fn name(&self) -> &'static str {
        "experts_scatter"
    }

    fn threads(&self) -> usize {
        THREADS
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, scatter, [x, places, out], [], *self);
    }
}

#[cube]
fn scatter(x: &[f32], places: &[u32], out: &mut [u32], #[comptime] kernel: Scatter) {
    begin();
    let spec = comptime!(kernel.0);
    let width = comptime!(kernel.1.width);
    let turns = comptime!(width.next_multiple_of(128).div_ceil(2 * THREADS));
    let choice = CUBE_POS_X as usize;
    let source = choice / comptime!(if spec.dealing == Dealing::Heads { 1 } else { spec.used });
    let mut pairs = Array::<u32>::new(turns);
    #[unroll]
    for i in 0..turns {
        let at = source * width + column_at((i * THREADS + thread()) * 2).min(comptime!(width - 2));
        pairs[i] = ptx::pack(x[at], x[at + 1], true);
    }
    let place = place_of(places, choice, spec);
    #[unroll]
    for i in 0..turns {
        let column = column_at((i * THREADS + thread()) * 2);
        if column < width {
            out[half_at(place, column, comptime!(kernel.1)) / 2] = pairs[i];
        }
    }
}

/// Adds each row's results, times their shares, in the order of its choices.
#[derive(Clone, Copy, Debug)]
pub struct Collect {
    pub blocks: Blocks,
    pub width: usize,
}

impl Collect {
    pub fn groups(self, rows: usize) -> [usize; 3] {
        [self.width.div_ceil(THREADS), rows, 1]
    }
}

impl Kernel for Collect {
    fn name(&self) -> &'static str {
        "experts_collect"
    }

    fn threads(&self) -> usize {
        THREADS
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, collect, [results, routes, places, out], [], *self);
    }
}

#[cube]
fn collect(results: &[f32], routes: &[f32], places: &[u32], out: &mut [f32], #[comptime] spec: Collect) {
    begin();
    let (row, i) = (CUBE_POS_Y as usize, CUBE_POS_X as usize * THREADS + thread());
    if i < spec.width {
        let used = comptime!(spec.blocks.used);
        let mut sum = 0f32;
        #[unroll]
        for slot in 0..used {
            let result = results[place_of(places, row * used + slot, spec.blocks) * spec.width + i];
            sum = fma(result, routes[(2 * row + 1) * used + slot], sum);
        }
        out[row * spec.width + i] = sum;
    }
}
