//! Turns a file's weights into records, once, at load.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::operand::{CHUNK, column_at};
use super::packing::{Packing, SHRINK, code_at};
use super::ptx::pack;
use crate::coded::byte;
use crate::emit::{Kernel, expand};
use crate::math::{begin, lane};
use crate::unpack::{row_at, unpack, widen};

/// One warp a record, on a grid of tiles by records by matrices, which lie one after another. A gate takes rows from both `a` and `b`; otherwise they are the
/// same matrix. Unquantised weights are multiplied by the f32 whose bits are `gain`.
#[derive(Clone, Copy, Debug)]
pub struct Repack {
    pub packing: Packing,
    pub cols: usize,
    pub gate: bool,
}

impl Kernel for Repack {
    fn name(&self) -> &'static str {
        "matmul_repack"
    }

    fn threads(&self) -> usize {
        32
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, repack, [a, b, out], [rows, tiles, gain], *self);
    }
}

#[cube]
fn row_start(row: usize, rows: usize, #[comptime] spec: Repack) -> usize {
    row_at(0usize, CUBE_POS_Z as usize * rows + row, comptime!(spec.packing.0), spec.cols)
}

/// The row of its matrix that is row `g + 8 * half` of this group's tile.
#[cube]
fn source_row(g: usize, #[comptime] half: usize, #[comptime] spec: Repack) -> usize {
    let tile = CUBE_POS_X as usize;
    if spec.gate { column_at(tile * 8 + g) } else { tile * 16 + g + 8 * half }
}

/// Copies the blocks of half of a record's rows, to the words from `start`. Past the matrix they are zeros.
#[cube]
fn copy_blocks(
    w: &[u16],
    out: &mut [u32],
    start: usize,
    rows: usize,
    #[comptime] half: usize,
    #[comptime] spec: Repack,
) {
    let dtype = comptime!(spec.packing.0);
    let length = comptime!(spec.packing.bytes() / 16);
    for word in range_stepped(lane(), comptime!(2 * length), 32usize) {
        let mut bits = 0u32;
        #[unroll]
        for i in 0..4usize {
            let row = source_row((4 * word + i) / length, half, spec);
            let at = CUBE_POS_Y as usize * length + (4 * word + i) % length;
            if row < rows && at < comptime!(dtype.bytes_for(spec.cols)) {
                bits |= byte(w, row_start(row, rows, spec), at) << comptime!(8 * i as u32);
            }
        }
        out[start + comptime!(2 * length * half) + word] = bits;
    }
}

/// Adds a lane's 32 weights of one row to its codes, and its scales and factors to theirs.
#[cube]
fn gather(
    w: &[u16],
    row: usize,
    rows: usize,
    first: usize,
    gain: f32,
    codes: &mut Array<u32>,
    scales: &mut Array<u32>,
    factors: &mut Array<f32>,
    #[comptime] half: usize,
    #[comptime] chunk: usize,
    #[comptime] spec: Repack,
) {
    let packing = comptime!(spec.packing);
    let coding = comptime!(packing.coding());
    let low = comptime!(packing.low_bits());
    let start = row_start(row, rows, spec);
    #[unroll]
    for piece in 0..2usize {
        let column = first + 16 * piece;
        if row < rows && column < spec.cols {
            if comptime!(coding.bits == 16) {
                let values = widen(w, start, column, comptime!(packing.0), spec.cols);
                #[unroll]
                for i in 0..8usize {
                    let pair = pack(values[2 * i] * gain, values[2 * i + 1] * gain, comptime!(packing.bfloat()));
                    codes[(piece * 8 + i) * 2 + half] = pair;
                }
            } else {
                let part = unpack(w, start, column, comptime!(packing.0));
                #[unroll]
                for i in 0..4usize {
                    // Swapping the middle bytes puts each pair's codes in the two halves of the word.
                    let bytes = part.codes.extract(i);
                    let four = (bytes & 0xff00_00ffu32) | ((bytes >> 8) & 0xff00) | ((bytes << 8) & 0x00ff_0000);
                    #[unroll]
                    for plane in 0..comptime!(1 + usize::from(coding.bits > low)) {
                        let bits = comptime!(if plane == 0 { low } else { coding.bits - low });
                        let place = comptime!(Packing::code_place(piece * 4 + i, bits));
                        let field =
                            (four >> comptime!((plane * low) as u32)) & comptime!(((1u32 << bits) - 1) * 0x0101_0101);
                        codes[comptime!(half * coding.bits + plane * low + place.0)] |= field << comptime!(place.1);
                    }
                }
                factors[half] = part.factor;
                factors[2 + half] = part.min_factor;
                if comptime!(coding.scale_bits > 0) {
                    #[unroll]
                    for kind in 0..comptime!(packing.kinds()) {
                        let place = comptime!(packing.scale_place(chunk, piece * 16 / coding.group, kind));
                        let field = if comptime!(kind == 0) { part.scale } else { part.min };
                        scales[comptime!(place.0)] |= field << comptime!(place.1 + 16 * half as u32);
                    }
                }
            }
        }
    }
}

#[cube]
fn zeros<T: Numeric>(#[comptime] len: usize) -> Array<T> {
    let mut out = Array::<T>::new(len);
    #[unroll]
    for i in 0..len {
        out[i] = T::from_int(0);
    }
    out
}

#[cube]
fn repack(a: &[u16], b: &[u16], out: &mut [u32], rows: usize, tiles: usize, gain: usize, #[comptime] spec: Repack) {
    begin();
    let tile = CUBE_POS_Z as usize * tiles + CUBE_POS_X as usize;
    let start =
        (tile * comptime!(spec.packing.records(spec.cols)) + CUBE_POS_Y as usize) * comptime!(spec.packing.bytes() / 4);
    if comptime!(spec.packing.is_verbatim()) {
        copy_blocks(a, out, start, rows, 0usize, spec);
        copy_blocks(b, out, start, rows, 1usize, spec);
    } else {
        arrange(a, b, out, start, rows, f32::reinterpret(gain as u32), spec);
    }
}

/// Writes the record whose words begin at `start`.
#[cube]
fn arrange(
    a: &[u16],
    b: &[u16],
    out: &mut [u32],
    start: usize,
    rows: usize,
    multiplier: f32,
    #[comptime] spec: Repack,
) {
    let packing = comptime!(spec.packing);
    let chunks = comptime!(packing.chunks());
    let (record, g) = (CUBE_POS_Y as usize, lane() / 4);
    let (a_row, b_row) = (source_row(g, 0usize, spec), source_row(g, 1usize, spec));
    let mut scales = zeros::<u32>(2usize);
    let mut factors = zeros::<f32>(4usize);
    #[unroll]
    for chunk in 0..chunks {
        let mut codes = zeros::<u32>(comptime!(packing.code_words()));
        let first = (record * chunks + chunk) * CHUNK + lane() % 4 * 32;
        gather(a, a_row, rows, first, multiplier, &mut codes, &mut scales, &mut factors, 0usize, chunk, spec);
        gather(b, b_row, rows, first, multiplier, &mut codes, &mut scales, &mut factors, 1usize, chunk, spec);
        #[unroll]
        for i in 0..comptime!(packing.code_words()) {
            out[start + comptime!(chunk * packing.code_words() * 32) + code_at(i, packing) as usize / 4] = codes[i];
        }
    }
    #[unroll]
    for kind in 0..comptime!(packing.kinds()) {
        // Scale fields unpack to a 64th of their value.
        let raise = comptime!(2f32.powi(if kind == 0 { 133 } else { 0 } - SHRINK + if chunks == 2 { 6 } else { 0 }));
        let pair = pack(factors[2 * kind] * raise, factors[2 * kind + 1] * raise, true);
        if comptime!(chunks == 1) {
            scales[kind] = pair;
        } else if lane() % 4 == 0 {
            out[start + comptime!(packing.factors_at() / 4 + kind * 8) + g] = pair;
        }
    }
    #[unroll]
    for i in 0..comptime!(packing.scale_words()) {
        out[start + comptime!(packing.scales_at() / 4 + i * 32) + lane()] = scales[i];
    }
}
