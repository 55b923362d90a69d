//! The product for prompts on Hopper. Each warp unpacks its own tile of weights in registers; the step's rows come
//! through shared memory. Columns are summed in order, so a row's arithmetic depends on no parameter here.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::finish::{Product, finish, read_added, row_of, weight_factor};
use super::operand::{BLOCK_BYTES, Factor, block_at};
use super::packing::{fragment, load_chunk, load_half};
use super::ptx;
use super::ring::{self, Ring, RingShape};
use super::{experts, stages};
use crate::emit::{Kernel, expand};
use crate::math::{Floats, Quad, await_earlier, read, thread, warp};

#[derive(Clone, Debug)]
pub struct Wgmma {
    pub product: Product,
    /// Tiles of weights that a group takes, one a warp: a multiple of 4.
    pub tiles: usize,
    /// Eights of the step's rows that a group takes: a power of two up to 32.
    pub eights: usize,
    /// Records of weights that wait in shared memory, for each warp.
    pub slots: usize,
    /// Chunks of the step's rows that wait in shared memory.
    pub stages: usize,
}

impl Wgmma {
    pub fn groups(&self, rows: usize) -> [usize; 3] {
        let matrix = &self.product.matrix;
        [rows.div_ceil(8 * self.eights), matrix.groups(matrix.parts.len(), self.tiles), 1]
    }

    pub fn shared_bytes(&self) -> usize {
        self.stage_barriers_at() + self.stages * stages::BARRIER_BYTES
    }

    fn ring(&self, part: usize) -> RingShape {
        let matrix = &self.product.matrix;
        RingShape { part: matrix.parts[part], cols: matrix.cols, slots: self.slots, tiles: 1, bulk: true, once: false }
    }

    fn stage_bytes(&self) -> usize {
        self.eights * BLOCK_BYTES
    }

    fn warp_bytes(&self) -> usize {
        self.slots * self.product.matrix.largest_record()
    }

    fn barriers_at(&self) -> usize {
        self.stages * self.stage_bytes() + self.tiles * self.warp_bytes()
    }

    fn stage_barriers_at(&self) -> usize {
        self.barriers_at() + self.tiles * self.slots * 8
    }

    /// The sums stay in named PTX registers. Copies between instructions in flight would make them run one by one.
    fn sums(&self) -> String {
        (0..4 * self.eights).map(|i| format!("sum{i}")).collect::<Vec<_>>().join(", ")
    }
}

impl Kernel for Wgmma {
    fn name(&self) -> &'static str {
        "matmul_wgmma"
    }

    fn threads(&self) -> usize {
        self.tiles * 32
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

/// Starts the copy of one chunk of the group's rows. One thread calls this.
#[cube]
fn fetch_stage(input: u64, shared: u32, chunk: usize, #[comptime] spec: &Wgmma) {
    let stage = (chunk % comptime!(spec.stages)) as u32;
    let bytes = comptime!(spec.stage_bytes());
    let barrier = stages::barrier(shared + comptime!(spec.stage_barriers_at() as u32), chunk, comptime!(spec.stages));
    let block = block_at(CUBE_POS_X as usize * comptime!(spec.eights), chunk, comptime!(spec.product.input));
    ptx::barrier_expect(barrier, bytes);
    ptx::copy_bulk(
        shared + stage * comptime!(bytes as u32),
        input + (block * BLOCK_BYTES) as u64,
        barrier,
        bytes,
        false,
    );
}

#[cube]
fn multiply(a: Quad, address: u32, #[comptime] spec: &Wgmma) {
    // No swizzle. The two 8x8 matrices of a step lie 128 bytes apart, and each eight rows a block apart.
    let layout = comptime!(((BLOCK_BYTES as u64 / 16) << 32) | ((128 / 16) << 16));
    let descriptor = u64::cast_from((address >> 4) & 0x3fff) | layout;
    let rows = comptime!(8 * spec.eights);
    let kind = comptime!(if spec.product.input.bfloat() { "bf16" } else { "f16" });
    let sums = comptime!(spec.sums());
    let a = read::<Quad>(a);
    gpu_asm!(
        "wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.{kind}.{kind} {{{sums}}}, {}, {}, 1, 1, 1, 0;",
        in(_) a, in(_) descriptor
    );
}

/// Keeps the unpacking of a fragment ahead of the fence that must follow it.
#[cube]
fn settle(a: Quad) -> Quad {
    let mut out = Quad::empty();
    #[unroll]
    for i in 0..4usize {
        let word: u32;
        gpu_asm!("mov.b32 {}, {};", out(_) word, in(_) a.extract(i));
        out.insert(i, word);
    }
    out
}

#[cube]
fn sum_fragment(#[comptime] eight: usize) -> Floats {
    let mut out = Floats::empty();
    #[unroll]
    for i in 0..4usize {
        let register = comptime!(4 * eight + i);
        let sum: f32;
        gpu_asm!("mov.f32 {}, sum{register};", out(_) sum);
        out.insert(i, sum);
    }
    out
}

#[cube]
fn sweep(memory: &[u16], ring: &Ring, input: u64, #[comptime] part: usize, #[comptime] spec: &Wgmma) {
    let shared = ptx::shared_address(memory);
    let shape = comptime!(spec.ring(part));
    let packing = comptime!(shape.part.packing);
    let chunks = comptime!(packing.chunks());
    let stages = comptime!(spec.stages);
    let total = comptime!(shape.records() * chunks);
    let barriers = shared + comptime!(spec.stage_barriers_at() as u32);
    if thread() == 0 {
        #[unroll]
        for chunk in 0..comptime!(stages.min(total)) {
            fetch_stage(input, shared, chunk.runtime(), spec);
        }
    }
    #[unroll]
    for register in 0..comptime!(4 * spec.eights) {
        gpu_asm!("mov.f32 sum{register}, 0f00000000;");
    }
    for turn in 0..comptime!(shape.records()) {
        let slot = ring::take(ring, turn, shape);
        #[unroll]
        for own in 0..chunks {
            let chunk = turn * chunks + own;
            let stage = (chunk % stages) as u32;
            let scaled = comptime!(packing.is_scaled());
            let mut words = if scaled {
                load_chunk(memory, slot, own, packing)
            } else {
                Array::new(comptime!(packing.code_words()))
            };
            // Half a chunk is unpacked while the half before it is multiplied.
            #[unroll]
            for half in 0..2usize {
                // These go straight into the registers that a product reads. The second half's are in use until the wait
                // after the first, and the assembler does not hold a load back for that.
                if comptime!(!scaled) {
                    load_half(memory, slot, &mut words, own, half, packing);
                }
                let mut a = Array::<Quad>::new(4usize);
                #[unroll]
                for step in 0..4usize {
                    a[step] = settle(fragment(&words, comptime!(4 * half + step), packing));
                }
                if comptime!(half == 0) {
                    stages::take(barriers, chunk, stages);
                }
                gpu_asm!("wgmma.fence.sync.aligned;");
                #[unroll]
                for step in 0..4usize {
                    let offset = comptime!((4 * half + step) as u32 * 256);
                    multiply(a[step], shared + stage * comptime!(spec.stage_bytes() as u32) + offset, spec);
                }
                gpu_asm!("wgmma.commit_group.sync.aligned;");
                gpu_asm!("wgmma.wait_group.sync.aligned 1;");
                if comptime!(half == 0) {
                    if chunk > 0 && chunk - 1 + stages < total {
                        if stages::leave(barriers, chunk - 1, stages, comptime!(spec.tiles)) {
                            fetch_stage(input, shared, chunk - 1 + stages, spec);
                        }
                    }
                    sync_plane();
                }
            }
        }
        ring::give_back(ring, turn, shape);
    }
    gpu_asm!("wgmma.wait_group.sync.aligned 0;");
}

#[cube]
fn product(
    weights: &[u32],
    blocks: &[u32],
    input: &[u32],
    factors: &[f32],
    residual: &[f32],
    _gain: &[f32],
    out: &mut [f32],
    next: &mut [u16],
    squares: &mut [f32],
    all_rows: usize,
    restore: usize,
    #[comptime] spec: &Wgmma,
) {
    let eights = comptime!(spec.eights);
    let registers = comptime!(4 * eights);
    gpu_asm!(".reg .f32 sum<{registers}>;");
    let own = experts::enter(ptx::global(weights), ptx::global(blocks), all_rows, comptime!(&spec.product));
    let rows = own.rows;
    let memory = ptx::declare_shared(comptime!(spec.shared_bytes()));
    let shared = ptx::shared_address(&memory);
    stages::open(shared + comptime!(spec.stage_barriers_at() as u32), comptime!(spec.stages));

    #[unroll]
    for part in 0..comptime!(spec.product.matrix.parts.len()) {
        let group = CUBE_POS_Y as usize - comptime!(spec.product.matrix.groups(part, spec.tiles));
        let shape = comptime!(spec.ring(part));
        let ending = comptime!(spec.product.ending(part));
        if group < comptime!(shape.part.tiles.div_ceil(spec.tiles)) {
            let ring = Ring {
                weights: own.weights,
                slots: shared
                    + (comptime!(spec.stages * spec.stage_bytes()) + warp() * comptime!(spec.warp_bytes())) as u32,
                barriers: shared + (comptime!(spec.barriers_at()) + warp() * comptime!(spec.slots * 8)) as u32,
                tile: group * comptime!(spec.tiles) + warp(),
                first_record: 0usize.runtime(),
                turns: comptime!(shape.records()).runtime(),
            };
            ring::open(&ring, shape);
            await_earlier();
            sweep(&memory, &ring, ptx::global(input), part, spec);

            // Loads cannot pass stores that may alias them, so they go in batches.
            let batch = comptime!(eights.min(8));
            #[unroll]
            for first in 0..comptime!(eights / batch) {
                let top = (CUBE_POS_X as usize * eights + first * batch) * 8;
                let mut residuals = Array::<Floats>::new(batch);
                let mut scales = Array::<Floats>::new(batch);
                #[unroll]
                for i in 0..batch {
                    residuals[i] = read_added(residual, own.expert, ring.tile, top + i * 8, rows, ending);
                    let mut scale = Floats::new(weight_factor(restore, comptime!(shape.part)));
                    if comptime!(spec.product.input.factor == Factor::Unit) {
                        #[unroll]
                        for j in 0..4usize {
                            scale.insert(j, scale.extract(j) * factors[row_of(top + i * 8, j).min(rows - 1)]);
                        }
                    }
                    scales[i] = scale;
                }
                #[unroll]
                for i in 0..batch {
                    let sums = sum_fragment(comptime!(first * batch + i));
                    if ring.tile < comptime!(shape.part.tiles) && top + i * 8 < rows {
                        let none = Floats::new(0.0);
                        finish(
                            sums,
                            scales[i],
                            residuals[i],
                            none,
                            ring.tile,
                            top + i * 8,
                            rows,
                            out,
                            next,
                            squares,
                            ending,
                        );
                    }
                }
            }
        }
    }
}
