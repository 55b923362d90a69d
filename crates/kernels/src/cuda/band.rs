//! `Mma`'s arithmetic for steps whose activations would cost it more traffic than the weights do. A group takes a band
//! of many tiles, whose warps go through the slices in turn, and share one copy of the activations.
//!
//! A matrix with too few bands for the device has its slices split over groups. `Total` then adds them.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::finish::{Product, finish, fragment_factors, read_addends, share_row_factors};
use super::mma::{FRAGMENT_BYTES, SLICES, filled, load_tiles, multiply_quarter, slice_start};
use super::operand::{BLOCK_BYTES, block_at};
use super::ring::{self, Ring, RingShape};
use super::{ptx, stages};
use crate::emit::{Kernel, expand};
use crate::math::{Floats, Quad, await_earlier, begin, lane, release_next, thread, warp};

#[derive(Clone, Debug)]
pub struct Band {
    pub product: Product,
    pub warps: usize,
    /// Tiles of weights that a warp takes.
    pub tiles: usize,
    /// Eights of the step's rows that a group takes.
    pub eights: usize,
    /// Groups that share a band's slices: 1, 2, 4 or 8.
    pub splits: usize,
    /// Turns of weights, and of activations, that wait in shared memory.
    pub slots: usize,
    pub stages: usize,
    pub resident: usize,
}

impl Band {
    pub fn groups(&self, rows: usize) -> [usize; 3] {
        let matrix = &self.product.matrix;
        [rows.div_ceil(8 * self.eights), self.splits, matrix.groups(matrix.parts.len(), self.warps * self.tiles)]
    }

    /// The most turns that a group takes.
    pub fn turns(&self) -> usize {
        (0..self.product.matrix.parts.len()).map(|part| self.ring(part).records().div_ceil(self.splits)).max().unwrap_or(1)
    }

    pub fn shared_bytes(&self) -> usize {
        self.factors_at() + self.eights * 32
    }

    fn ring(&self, part: usize) -> RingShape {
        let Self { slots, tiles, ref product, .. } = *self;
        RingShape { part: product.matrix.parts[part], cols: product.matrix.cols, slots, tiles, bulk: true, once: true }
    }

    fn stage_bytes(&self) -> usize {
        let chunks = self.product.matrix.parts.iter().map(|part| part.packing.chunks()).max().unwrap_or(1);
        self.eights * chunks * BLOCK_BYTES
    }

    fn warp_bytes(&self) -> usize {
        self.slots * self.tiles * self.product.matrix.largest_record()
    }

    fn stage_barriers_at(&self) -> usize {
        self.stages * self.stage_bytes() + self.warps * self.warp_bytes()
    }

    fn barriers_at(&self) -> usize {
        self.stage_barriers_at() + self.stages * stages::BARRIER_BYTES
    }

    fn factors_at(&self) -> usize {
        self.barriers_at() + self.warps * self.slots * 8
    }
}

impl Kernel for Band {
    fn name(&self) -> &'static str {
        "matmul_mma_band"
    }

    fn threads(&self) -> usize {
        self.warps * 32
    }

    fn resident(&self) -> usize {
        self.resident
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, band, [weights, sums, input, factors, residual, gain, out, next, squares], [rows, restore], self);
    }
}

/// Adds the slices of a `Band` that is split, and ends the product. A warp takes one fragment.
#[derive(Clone, Debug)]
pub struct Total(pub Product);

impl Total {
    const WARPS: usize = 8;

    pub fn groups(&self, rows: usize) -> [usize; 3] {
        [rows.div_ceil(8), self.0.matrix.groups(self.0.matrix.parts.len(), Self::WARPS), 1]
    }

    /// The size of the sums that it reads.
    pub fn bytes(&self, rows: usize) -> usize {
        rows.div_ceil(8) * self.0.matrix.tiles() * SLICES * FRAGMENT_BYTES
    }
}

impl Kernel for Total {
    fn name(&self) -> &'static str {
        "matmul_mma_total"
    }

    fn threads(&self) -> usize {
        Self::WARPS * 32
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, total, [weights, sums, input, factors, residual, gain, out, next, squares], [rows, restore], &self.0);
    }
}

/// Where a lane's sums for the first slice of a fragment lie. Those of the others follow, a warp apart.
#[cube]
fn sums_at(eight: usize, tile: usize, #[comptime] part: usize, #[comptime] product: &Product) -> usize {
    let fragment = eight * comptime!(product.matrix.tiles()) + comptime!(product.matrix.groups(part, 1)) + tile;
    fragment * comptime!(SLICES * 32) + lane()
}

/// Starts the copies of the activations that meet a turn's records. One thread calls this.
#[cube]
fn fetch_stage(ring: &Ring, input: u64, shared: u32, turn: usize, rows: usize, #[comptime] chunks: usize, #[comptime] spec: &Band) {
    let bytes = comptime!(chunks * BLOCK_BYTES);
    let barrier = stages::barrier(shared + comptime!(spec.stage_barriers_at() as u32), turn, comptime!(spec.stages));
    let stage = shared + (turn % comptime!(spec.stages) * comptime!(spec.stage_bytes())) as u32;
    ptx::barrier_expect(barrier, comptime!(spec.eights * bytes));
    #[unroll]
    for n in 0..comptime!(spec.eights) {
        let eight = (CUBE_POS_X as usize * comptime!(spec.eights) + n).min((rows - 1) / 8);
        let block = block_at(eight, (ring.first_record + turn) * chunks, comptime!(spec.product.input));
        ptx::copy_bulk(stage + comptime!((n * bytes) as u32), input + (block * BLOCK_BYTES) as u64, barrier, bytes, false);
    }
}

/// Adds one turn's products to `sums`.
#[cube]
fn multiply(slot: u32, stage: u32, sums: &mut Array<Floats>, #[comptime] part: usize, #[comptime] spec: &Band) {
    let packing = comptime!(spec.product.matrix.parts[part].packing);
    let chunks = comptime!(packing.chunks());
    let eights = comptime!(spec.eights);
    #[unroll]
    for chunk in 0..chunks {
        let words = load_tiles(slot, chunk, comptime!(spec.tiles), packing);
        #[unroll]
        for quarter in 0..4usize {
            let mut b = Array::<Quad>::new(eights);
            #[unroll]
            for n in 0..eights {
                let offset = comptime!(((n * chunks + chunk) * BLOCK_BYTES + quarter * 512) as u32);
                b[n] = ptx::shared_quad(stage + lane() as u32 * 16 + offset);
            }
            multiply_quarter(&words, &b, 0usize, quarter, sums, eights, packing);
        }
    }
}

#[cube]
fn band(
    weights: &[u32],
    sums: &mut [Floats],
    input: &[u32],
    factors: &[f32],
    residual: &[f32],
    gain: &[f32],
    out: &mut [f32],
    next: &mut [u16],
    squares: &mut [f32],
    rows: usize,
    restore: usize,
    #[comptime] spec: &Band,
) {
    release_next();
    let shared = ptx::shared(comptime!(spec.shared_bytes()));
    let barriers = shared + comptime!(spec.stage_barriers_at() as u32);
    let row_factors = shared + comptime!(spec.factors_at() as u32);
    let operand = comptime!(spec.product.input);
    let stages = comptime!(spec.stages);
    let eights = comptime!(spec.eights);
    let fragments = comptime!(spec.tiles * eights);
    let slices = comptime!(SLICES / spec.splits);
    let top = CUBE_POS_X as usize * comptime!(8 * eights);
    let first_slice = if comptime!(spec.splits == 1) { 0usize.runtime() } else { CUBE_POS_Y as usize * slices };
    stages::open(barriers, stages);

    #[unroll]
    for part in 0..comptime!(spec.product.matrix.parts.len()) {
        let group = CUBE_POS_Z as usize - comptime!(spec.product.matrix.groups(part, spec.warps * spec.tiles));
        let shape = comptime!(spec.ring(part));
        let ending = comptime!(spec.product.ending(part));
        let records = comptime!(shape.records());
        let chunks = comptime!(shape.part.packing.chunks());
        if group < comptime!(shape.part.tiles.div_ceil(spec.warps * spec.tiles)) {
            let first_record = slice_start(first_slice, records);
            let ring = Ring {
                weights: ptx::global(weights),
                slots: shared + (comptime!(stages * spec.stage_bytes()) + warp() * comptime!(spec.warp_bytes())) as u32,
                barriers: shared + (comptime!(spec.barriers_at()) + warp() * comptime!(spec.slots * 8)) as u32,
                tile: (group * comptime!(spec.warps) + warp()) * comptime!(spec.tiles),
                first_record,
                turns: slice_start(first_slice + slices, records) - first_record,
            };
            ring::open(&ring, shape);
            await_earlier();
            if thread() < ring.turns.min(stages) {
                fetch_stage(&ring, ptx::global(input), shared, thread(), rows, chunks, spec);
            }
            sync_plane();
            if comptime!(spec.splits == 1) {
                share_row_factors(factors, 0u64, row_factors, top, rows, eights, comptime!(spec.warps), comptime!(&spec.product));
            }

            // Adding to -0 changes no bit.
            let mut totals = filled(comptime!(-0f32), fragments);
            for slice in first_slice..first_slice + slices {
                let mut own = filled(0f32, fragments);
                for turn in slice_start(slice, records) - first_record..slice_start(slice + 1, records) - first_record {
                    let slot = ring::take(&ring, turn, shape);
                    stages::take(barriers, turn, stages);
                    multiply(slot, shared + (turn % stages * comptime!(spec.stage_bytes())) as u32, &mut own, part, spec);
                    ring::give_back(&ring, turn, shape);
                    if turn + stages < ring.turns {
                        if stages::leave(barriers, turn, stages, comptime!(spec.warps)) {
                            fetch_stage(&ring, ptx::global(input), shared, turn + stages, rows, chunks, spec);
                        }
                    }
                }
                #[unroll]
                for i in 0..fragments {
                    let (tile, first) = (ring.tile + i / eights, top + i % eights * 8);
                    if comptime!(spec.splits == 1) {
                        totals[i] += own[i];
                    } else if tile < comptime!(shape.part.tiles) && first < rows {
                        sums[sums_at(first / 8, tile, part, comptime!(&spec.product)) + slice * 32] = own[i];
                    }
                }
            }

            if comptime!(spec.splits == 1) {
                sync_cube();
                #[unroll]
                for i in 0..fragments {
                    let (tile, first) = (ring.tile + i / eights, i % eights * 8);
                    if tile < comptime!(shape.part.tiles) && top + first < rows {
                        let (added, gains) = read_addends(residual, gain, tile, top + first, rows, ending);
                        let scale = fragment_factors(restore, row_factors, first.runtime(), comptime!(shape.part), operand);
                        finish(totals[i], scale, added, gains, tile, top + first, rows, out, next, squares, ending);
                    }
                }
            }
        }
    }
}

#[cube]
fn total(
    _weights: &[u32],
    sums: &[Floats],
    _input: &[u32],
    factors: &[f32],
    residual: &[f32],
    gain: &[f32],
    out: &mut [f32],
    next: &mut [u16],
    squares: &mut [f32],
    rows: usize,
    restore: usize,
    #[comptime] product: &Product,
) {
    begin();
    let row_factors = ptx::shared(32usize);
    let top = CUBE_POS_X as usize * 8;
    #[unroll]
    for part in 0..comptime!(product.matrix.parts.len()) {
        let group = CUBE_POS_Y as usize - comptime!(product.matrix.groups(part, Total::WARPS));
        let ending = comptime!(product.ending(part));
        if group < comptime!(ending.part.tiles.div_ceil(Total::WARPS)) {
            let tile = group * comptime!(Total::WARPS) + warp();
            let at = sums_at(top / 8, tile.min(comptime!(ending.part.tiles - 1)), part, product);
            let mut total = sums[at];
            #[unroll]
            for slice in 1..SLICES {
                total += sums[at + slice * 32];
            }
            let (added, gains) = read_addends(residual, gain, tile, top, rows, ending);
            share_row_factors(factors, 0u64, row_factors, top, rows, 1usize, comptime!(Total::WARPS), product);
            sync_cube();
            if tile < comptime!(ending.part.tiles) {
                let scale = fragment_factors(restore, row_factors, 0usize, ending.part, comptime!(product.input));
                finish(total, scale, added, gains, tile, top, rows, out, next, squares, ending);
            }
        }
    }
}
