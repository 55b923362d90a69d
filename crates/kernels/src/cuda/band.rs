//! `Mma`'s arithmetic for tall matrices, where it would start many groups that each read all of the activations. A group
//! takes a band of many tiles. Its warps go through the slices in turn, and share one copy of the activations.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::finish::{Product, finish, fragment_factors, read_added, read_gain, share_row_factors};
use super::mma::{SLICES, load_tiles, multiply_quarter, slice_start};
use super::operand::{BLOCK_BYTES, block_at};
use super::ring::{self, Ring, RingShape};
use super::{ptx, stages};
use crate::emit::{Kernel, expand};
use crate::math::{Floats, Quad, await_earlier, filled, lane, release_next, thread, warp};

#[derive(Clone, Debug)]
pub struct Band {
    pub product: Product,
    pub warps: usize,
    /// Tiles of weights that a warp takes.
    pub tiles: usize,
    /// Eights of the step's rows that a group takes.
    pub eights: usize,
    /// Turns of weights, and of activations, that wait in shared memory.
    pub slots: usize,
    pub stages: usize,
}

impl Band {
    pub fn groups(&self, rows: usize) -> [usize; 3] {
        let matrix = &self.product.matrix;
        [rows.div_ceil(8 * self.eights), matrix.groups(matrix.parts.len(), self.warps * self.tiles), 1]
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

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(
            builder,
            band,
            [weights, blocks, input, factors, residual, gain, out, next, squares],
            [rows, restore],
            self
        );
    }
}

/// Starts the copies of the activations that meet a turn's records. One thread calls this.
#[cube]
fn fetch_stage(input: u64, shared: u32, turn: usize, rows: usize, #[comptime] chunks: usize, #[comptime] spec: &Band) {
    let bytes = comptime!(chunks * BLOCK_BYTES);
    let barrier = stages::barrier(shared + comptime!(spec.stage_barriers_at() as u32), turn, comptime!(spec.stages));
    let stage = shared + (turn % comptime!(spec.stages) * comptime!(spec.stage_bytes())) as u32;
    ptx::barrier_expect(barrier, comptime!(spec.eights * bytes));
    #[unroll]
    for n in 0..comptime!(spec.eights) {
        let eight = (CUBE_POS_X as usize * comptime!(spec.eights) + n).min((rows - 1) / 8);
        let block = block_at(eight, turn * chunks, comptime!(spec.product.input));
        ptx::copy_bulk(
            stage + comptime!((n * bytes) as u32),
            input + (block * BLOCK_BYTES) as u64,
            barrier,
            bytes,
            false,
        );
    }
}

/// Adds one turn's products to `sums`.
#[cube]
fn multiply(
    memory: &[u16],
    slot: u32,
    stage: u32,
    sums: &mut Array<Floats>,
    #[comptime] part: usize,
    #[comptime] spec: &Band,
) {
    let packing = comptime!(spec.product.matrix.parts[part].packing);
    let chunks = comptime!(packing.chunks());
    let eights = comptime!(spec.eights);
    #[unroll]
    for chunk in 0..chunks {
        let words = load_tiles(memory, slot, chunk, comptime!(spec.tiles), packing);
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
    _blocks: &[u32],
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
    let memory = ptx::declare_shared(comptime!(spec.shared_bytes()));
    let shared = ptx::shared_address(&memory);
    let barriers = shared + comptime!(spec.stage_barriers_at() as u32);
    let row_factors = shared + comptime!(spec.factors_at() as u32);
    let operand = comptime!(spec.product.input);
    let stages = comptime!(spec.stages);
    let eights = comptime!(spec.eights);
    let fragments = comptime!(spec.tiles * eights);
    let top = CUBE_POS_X as usize * comptime!(8 * eights);
    stages::open(barriers, stages);

    #[unroll]
    for part in 0..comptime!(spec.product.matrix.parts.len()) {
        let group = CUBE_POS_Y as usize - comptime!(spec.product.matrix.groups(part, spec.warps * spec.tiles));
        let shape = comptime!(spec.ring(part));
        let ending = comptime!(spec.product.ending(part));
        let records = comptime!(shape.records());
        let chunks = comptime!(shape.part.packing.chunks());
        if group < comptime!(shape.part.tiles.div_ceil(spec.warps * spec.tiles)) {
            let ring = Ring {
                weights: ptx::global(weights),
                slots: shared + (comptime!(stages * spec.stage_bytes()) + warp() * comptime!(spec.warp_bytes())) as u32,
                barriers: shared + (comptime!(spec.barriers_at()) + warp() * comptime!(spec.slots * 8)) as u32,
                tile: (group * comptime!(spec.warps) + warp()) * comptime!(spec.tiles),
                first_record: 0usize.runtime(),
                turns: records.runtime(),
            };
            ring::open(&ring, shape);
            await_earlier();
            if thread() < comptime!(records.min(stages)) {
                fetch_stage(ptx::global(input), shared, thread(), rows, chunks, spec);
            }
            sync_plane();
            share_row_factors(
                factors,
                0u64,
                row_factors,
                top,
                rows,
                eights,
                comptime!(spec.warps),
                comptime!(&spec.product),
            );

            // Adding to -0 changes no bit.
            let mut totals = filled(comptime!(-0f32), fragments);
            for slice in 0..SLICES {
                let mut sums = filled(0f32, fragments);
                for turn in slice_start(slice, records)..slice_start(slice + 1, records) {
                    let slot = ring::take(&ring, turn, shape);
                    stages::take(barriers, turn, stages);
                    multiply(
                        &memory,
                        slot,
                        shared + (turn % stages * comptime!(spec.stage_bytes())) as u32,
                        &mut sums,
                        part,
                        spec,
                    );
                    ring::give_back(&ring, turn, shape);
                    if turn + stages < records {
                        if stages::leave(barriers, turn, stages, comptime!(spec.warps)) {
                            fetch_stage(ptx::global(input), shared, turn + stages, rows, chunks, spec);
                        }
                    }
                }
                #[unroll]
                for i in 0..fragments {
                    totals[i] += sums[i];
                }
            }

            sync_cube();
            #[unroll]
            for i in 0..fragments {
                let (tile, first) = (ring.tile + i / eights, i % eights * 8);
                if tile < comptime!(shape.part.tiles) && top + first < rows {
                    let (added, gains) =
                        (read_added(residual, 0usize, tile, top + first, rows, ending), read_gain(gain, tile, ending));
                    let scale = fragment_factors(restore, row_factors, first.runtime(), comptime!(shape.part), operand);
                    finish(totals[i], scale, added, gains, tile, top + first, rows, out, next, squares, ending);
                }
            }
        }
    }
}
