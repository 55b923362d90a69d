//! The product for few rows, which memory bounds. Each warp takes one slice of a tile's records, and their sums are
//! added in order. So a row's arithmetic depends on the weights' shape alone, and not on any parameter here.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::experts::{self, input_row};
use super::finish::{Product, finish, fragment_factors, read_added, read_gain, share_row_factors};
use super::operand::{BLOCK_BYTES, block_at};
use super::packing::{Packing, fragment, load_chunk};
use super::ptx;
use super::ring::{self, Ring, RingShape};
use crate::emit::{Kernel, expand};
use crate::math::{Floats, Quad, await_earlier, filled, lane, warp};

/// Runs of records that are summed apart.
pub const SLICES: usize = 8;
const WARPS: usize = SLICES;
const FRAGMENT_BYTES: usize = 512;

/// The first record of a slice.
#[cube]
pub fn slice_start(slice: usize, #[comptime] records: usize) -> usize {
    if comptime!(records % SLICES == 0) { slice * comptime!(records / SLICES) } else { slice * records / SLICES }
}

#[derive(Clone, Debug)]
pub struct Mma {
    pub product: Product,
    /// Tiles of weights that a group takes.
    pub tiles: usize,
    /// Eights of the step's rows that a group takes.
    pub eights: usize,
    /// Turns of weights that wait in shared memory. They load while the kernel before still runs.
    pub slots: usize,
    /// Whether a whole record's activations are loaded ahead, and not one chunk's. That takes more registers.
    pub deep: bool,
    /// As in `RingShape`.
    pub bulk: bool,
    pub once: bool,
    pub resident: usize,
}

impl Mma {
    pub fn groups(&self, rows: usize) -> [usize; 3] {
        let matrix = &self.product.matrix;
        [rows.div_ceil(8 * self.eights), matrix.groups(matrix.parts.len(), self.tiles), 1]
    }

    /// The most turns that a warp takes.
    pub fn turns(&self) -> usize {
        (0..self.product.matrix.parts.len()).map(|part| self.ring(part).records().div_ceil(SLICES)).max().unwrap_or(1)
    }

    pub fn shared_bytes(&self) -> usize {
        self.factors_at() + self.eights * 32
    }

    fn ring(&self, part: usize) -> RingShape {
        let Self { slots, tiles, bulk, once, ref product, .. } = *self;
        RingShape { part: product.matrix.parts[part], cols: product.matrix.cols, slots, tiles, bulk, once }
    }

    /// A warp's slots, which afterwards hold its sums.
    fn warp_bytes(&self) -> usize {
        self.tiles * (self.slots * self.product.matrix.largest_record()).max(self.eights * FRAGMENT_BYTES)
    }

    fn barriers_at(&self) -> usize {
        WARPS * self.warp_bytes()
    }

    fn factors_at(&self) -> usize {
        self.barriers_at() + WARPS * self.slots * 8
    }
}

impl Kernel for Mma {
    fn name(&self) -> &'static str {
        "matmul_mma"
    }

    fn threads(&self) -> usize {
        WARPS * 32
    }

    fn resident(&self) -> usize {
        self.resident
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(
            builder,
            product,
            [weights, blocks, input, factors, residual, gain, out, next, squares],
            [rows, restore],
            self
        );
    }
}

/// `load_chunk` for each record of a slot.
#[cube]
pub fn load_tiles(
    memory: &[u16],
    slot: u32,
    #[comptime] chunk: usize,
    #[comptime] tiles: usize,
    #[comptime] packing: Packing,
) -> Sequence<Array<u32>> {
    let mut words = Sequence::<Array<u32>>::new();
    #[unroll]
    for tile in 0..tiles {
        words.push(load_chunk(memory, slot + comptime!((tile * packing.bytes()) as u32), chunk, packing));
    }
    words
}

/// Adds a quarter of a chunk to the sums of each tile and eight. The eights' activations start at `b[held]`.
#[cube]
pub fn multiply_quarter(
    words: &Sequence<Array<u32>>,
    b: &Array<Quad>,
    #[comptime] held: usize,
    #[comptime] quarter: usize,
    sums: &mut Array<Floats>,
    #[comptime] eights: usize,
    #[comptime] packing: Packing,
) {
    #[unroll]
    for step in 0..2usize {
        #[unroll]
        for tile in 0..words.len() {
            let a = fragment(words.index(tile), comptime!(2 * quarter + step), packing);
            #[unroll]
            for n in 0..eights {
                let b0 = b[held + n].extract(comptime!(2 * step));
                let b1 = b[held + n].extract(comptime!(2 * step + 1));
                let at = comptime!(tile * eights + n);
                sums[at] = ptx::mma(a, b0, b1, sums[at], comptime!(packing.bfloat()));
            }
        }
    }
}

/// A warp's sums for its share of the records.
#[cube]
fn sweep(
    memory: &[u16],
    ring: &Ring,
    sources: &Array<u64>,
    b: &mut Array<Quad>,
    #[comptime] part: usize,
    #[comptime] spec: &Mma,
) -> Array<Floats> {
    let shape = comptime!(spec.ring(part));
    let packing = comptime!(shape.part.packing);
    let chunks = comptime!(packing.chunks());
    let depth = comptime!(if spec.deep { chunks } else { 1 });
    let eights = comptime!(spec.eights);
    let tiles = comptime!(spec.tiles);
    let mut sums = filled(0f32, comptime!(tiles * eights));
    let turns = comptime!(shape.records().div_ceil(SLICES));
    for turn in 0..turns {
        if turn < ring.turns {
            let slot = ring::take(ring, turn, shape);
            let more = turn + 1 < ring.turns;
            #[unroll]
            for chunk in 0..chunks {
                let words = load_tiles(memory, slot, chunk, tiles, packing);
                #[unroll]
                for quarter in 0..4usize {
                    let held = comptime!((chunk % depth * 4 + quarter) * eights);
                    multiply_quarter(&words, &*b, held, quarter, &mut sums, eights, packing);
                    // The registers are free, so their next contents can start on their way.
                    let offset = (turn * chunks + comptime!(chunk + depth)) * BLOCK_BYTES + comptime!(quarter * 512);
                    if comptime!(chunk + depth < chunks) || more {
                        #[unroll]
                        for n in 0..eights {
                            b[held + n] = ptx::load_quad(sources[n] + offset as u64);
                        }
                    }
                }
            }
            if comptime!(turns > shape.slots || !shape.bulk) {
                ring::give_back(ring, turn, shape);
            }
        }
    }
    sums
}

#[cube]
fn product(
    weights: &[u32],
    blocks: &[u32],
    input: &[u32],
    factors: &[f32],
    residual: &[f32],
    gain: &[f32],
    out: &mut [f32],
    next: &mut [u16],
    squares: &mut [f32],
    all_rows: usize,
    restore: usize,
    #[comptime] spec: &Mma,
) {
    let own = experts::enter(ptx::global(weights), ptx::global(blocks), all_rows, comptime!(&spec.product));
    let rows = own.rows;
    let memory = ptx::declare_shared(comptime!(spec.shared_bytes()));
    let shared = ptx::shared_address(&memory);
    let operand = comptime!(spec.product.input);
    let eights = comptime!(spec.eights);
    let fragments = comptime!(spec.tiles * eights);
    let owned = comptime!(fragments.div_ceil(WARPS));
    let top = CUBE_POS_X as usize * comptime!(8 * eights);
    let row_factors = shared + comptime!(spec.factors_at() as u32);

    #[unroll]
    for part in 0..comptime!(spec.product.matrix.parts.len()) {
        let group = CUBE_POS_Y as usize - comptime!(spec.product.matrix.groups(part, spec.tiles));
        let shape = comptime!(spec.ring(part));
        let ending = comptime!(spec.product.ending(part));
        if group < comptime!(shape.part.tiles.div_ceil(spec.tiles)) {
            let records = comptime!(shape.records());
            let ring = Ring {
                weights: own.weights,
                slots: shared + (warp() * comptime!(spec.warp_bytes())) as u32,
                barriers: shared + (comptime!(spec.barriers_at()) + warp() * comptime!(spec.slots * 8)) as u32,
                tile: group * comptime!(spec.tiles),
                first_record: slice_start(warp(), records),
                turns: slice_start(warp() + 1, records) - slice_start(warp(), records),
            };
            ring::open(&ring, shape);

            // Warp `w` ends fragments `w`, `w + 8` and so on. What they need is read early, to hide its latency.
            let mut gains = Array::<Floats>::new(owned);
            let mut residuals = Array::<Floats>::new(owned);
            #[unroll]
            for i in 0..owned {
                gains[i] = read_gain(gain, ring.tile + (i * WARPS + warp()) / eights, ending);
                residuals[i] = Floats::new(0.0);
            }
            let chunks = comptime!(shape.part.packing.chunks());
            let mut sources = Array::<u64>::new(eights);
            #[unroll]
            for n in 0..eights {
                let row =
                    input_row(ptx::global(blocks), (top + n * 8 + lane() / 4).min(rows - 1), comptime!(&spec.product));
                let block = block_at(row / 8, ring.first_record * chunks, operand);
                sources[n] = ptx::global(input) + (block * BLOCK_BYTES + (row % 8 * 4 + lane() % 4) * 16) as u64;
            }
            await_earlier();

            // The first chunks of each eight rows, by quarters.
            let quarters = comptime!(if spec.deep { 4 * chunks } else { 4 });
            let mut b = Array::<Quad>::new(comptime!(quarters * eights));
            #[unroll]
            for i in 0..comptime!(quarters * eights) {
                b[i] = ptx::load_quad(sources[comptime!(i % eights)] + comptime!((i / eights * 512) as u64));
            }
            if comptime!(ending.adds()) {
                #[unroll]
                for i in 0..owned {
                    let at = i * WARPS + warp();
                    if at < fragments {
                        let (tile, first) = (ring.tile + at / eights, top + at % eights * 8);
                        residuals[i] = read_added(residual, own.expert, tile, first, rows, ending);
                    }
                }
            }
            share_row_factors(
                factors,
                ptx::global(blocks),
                row_factors,
                top,
                rows,
                eights,
                WARPS,
                comptime!(&spec.product),
            );

            let sums = sweep(&memory, &ring, &sources, &mut b, part, spec);
            sync_plane();
            #[unroll]
            for i in 0..fragments {
                ptx::share_floats(ring.slots + (i * FRAGMENT_BYTES + lane() * 16) as u32, sums[i]);
            }
            sync_cube();

            #[unroll]
            for i in 0..owned {
                let at = i * WARPS + warp();
                let (tile, first) = (ring.tile + at / eights, at % eights * 8);
                if at < fragments && tile < comptime!(shape.part.tiles) && top + first < rows {
                    let start = shared + (at * FRAGMENT_BYTES + lane() * 16) as u32;
                    let mut total = ptx::shared_floats(start);
                    #[unroll]
                    for other in 1..WARPS {
                        total += ptx::shared_floats(start + comptime!((other * spec.warp_bytes()) as u32));
                    }
                    let scale = fragment_factors(restore, row_factors, first, comptime!(shape.part), operand);
                    finish(total, scale, residuals[i], gains[i], tile, top + first, rows, out, next, squares, ending);
                }
            }
        }
    }
}
