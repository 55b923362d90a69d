//! What a product does with a fragment of sums: 16 rows of weights by eight rows of the step.

use assay_formats::DType;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::experts::{Blocks, input_row, output_row};
use super::operand::{BLOCK_BYTES, Factor, Operand, block_at, column_at, half_at};
use super::packing::{Matrix, Part, SHRINK};
use super::ptx::{self, times};
use crate::math::{Floats, lane, warp, warp_sum};
use crate::portable::Combine;

#[derive(Clone, Debug, PartialEq)]
pub struct Product {
    pub matrix: Matrix,
    pub input: Operand,
    pub combine: Combine,
    /// The operand of the next products. A gate writes it in place of plain rows, and others as well as them. With
    /// `Factor::Norm` it holds the sums times the weight of the norm between, and leaves the rest of that to its readers.
    pub feeds: Option<Operand>,
    /// Set if the weights are one such matrix for each expert, and a group's rows are a block.
    pub routed: Option<Blocks>,
    /// Whether the residual is a table of biases: for each expert, those of its gate, its up and its down product.
    pub biased: bool,
}

/// One part of a product.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub part: Part,
    pub width: usize,
    pub combine: Combine,
    pub feeds: Option<Operand>,
    pub routed: Option<Blocks>,
    /// Set to the matrix's columns if it has biases.
    pub biased: Option<usize>,
}

impl Ending {
    pub fn adds(self) -> bool {
        self.combine == Combine::Add || self.biased.is_some()
    }

    pub fn is_normed(self) -> bool {
        self.feeds.is_some_and(|operand| operand.factor != Factor::One)
    }
}

impl Product {
    pub(super) fn ending(&self, part: usize) -> Ending {
        Ending {
            part: self.matrix.parts[part],
            width: self.matrix.outputs(),
            combine: self.combine,
            feeds: self.feeds,
            routed: self.routed,
            biased: self.biased.then_some(self.matrix.cols),
        }
    }
}

/// What undoes the scaling of packed weights. `restore` holds the bits of that of F32 weights.
#[cube]
pub fn weight_factor(restore: usize, #[comptime] part: Part) -> f32 {
    if comptime!(part.packing.0 == DType::F32) {
        f32::reinterpret(restore as u32)
    } else {
        let factor = comptime!(if part.packing.is_scaled() { 2f32.powi(SHRINK) } else { 1.0 });
        factor.runtime()
    }
}

/// What a row of the operand is still to be multiplied by. A whole warp calls this.
#[cube]
fn row_factor(factors: &[f32], row: usize, #[comptime] input: Operand) -> f32 {
    let count = comptime!(input.factors());
    if comptime!(input.factor == Factor::Unit) {
        factors[row]
    } else {
        let mut sum = 0f32;
        #[unroll]
        for i in 0..comptime!(count.div_ceil(32)) {
            let at = i * 32 + lane();
            sum += select(at < count, factors[row * count + at.min(comptime!(count - 1))], 0.0);
        }
        let eps = comptime!(if let Factor::Norm { eps } = input.factor { eps } else { 0.0 });
        fma(warp_sum::<f32>(sum), comptime!(1.0 / input.width as f32), eps).inverse_sqrt()
    }
}

/// A group writes the factors of its rows at `to`, in shared memory. `blocks` is for a routed product.
#[cube]
pub fn share_row_factors(
    factors: &[f32],
    blocks: u64,
    to: u32,
    top: usize,
    rows: usize,
    #[comptime] eights: usize,
    #[comptime] warps: usize,
    #[comptime] product: &Product,
) {
    let input = comptime!(product.input);
    if comptime!(input.factor != Factor::One) {
        if top + warp() < rows {
            let turns = comptime!((8 * eights).div_ceil(warps));
            // All loads come before the first store, so that they are in flight together.
            let mut own = Array::<f32>::new(turns);
            #[unroll]
            for i in 0..turns {
                own[i] =
                    row_factor(factors, input_row(blocks, (top + i * warps + warp()).min(rows - 1), product), input);
            }
            #[unroll]
            for i in 0..turns {
                if lane() == 0 && i * warps + warp() < comptime!(8 * eights) {
                    ptx::share_word(to + (i * warps + warp()) as u32 * 4, u32::reinterpret(own[i]));
                }
            }
        }
    }
}

/// What the sums of the group's eight rows from `first` are multiplied by, after `share_row_factors`.
#[cube]
pub fn fragment_factors(
    restore: usize,
    row_factors: u32,
    first: usize,
    #[comptime] part: Part,
    #[comptime] input: Operand,
) -> Floats {
    let mut scale = Floats::new(weight_factor(restore, part));
    if comptime!(input.factor != Factor::One) {
        #[unroll]
        for j in 0..4usize {
            let factor = f32::reinterpret(ptx::shared_word(row_factors + row_of(first, j) as u32 * 4));
            scale.insert(j, scale.extract(j) * factor);
        }
    }
    scale
}

/// The output of the part that element `i` of a lane's fragment belongs to.
#[cube]
fn output_of(tile: usize, #[comptime] i: usize) -> usize {
    tile * 16 + lane() / 4 + comptime!(i / 2 * 8)
}

#[cube]
pub fn row_of(top: usize, #[comptime] i: usize) -> usize {
    top + lane() % 4 * 2 + comptime!(i % 2)
}

/// Reads `values` in the shape of a fragment. With a `stride` of 0 they are one row.
#[cube]
fn read_fragment(
    values: &[f32],
    tile: usize,
    top: usize,
    rows: usize,
    #[comptime] stride: usize,
    #[comptime] part: Part,
) -> Floats {
    let mut out = Floats::empty();
    #[unroll]
    for i in 0..4usize {
        let column = part.first_output + output_of(tile, i).min(comptime!(part.outputs - 1));
        out.insert(i, values[row_of(top, i).min(rows - 1) * stride + column]);
    }
    out
}

/// What `finish` adds to a fragment: a residual, the biases of `expert`, or nothing.
#[cube]
pub fn read_added(
    residual: &[f32],
    expert: usize,
    tile: usize,
    top: usize,
    rows: usize,
    #[comptime] spec: Ending,
) -> Floats {
    let cols = comptime!(spec.biased.unwrap_or(0));
    let mut added = Floats::new(0.0);
    if comptime!(spec.combine == Combine::Add) {
        added = read_fragment(residual, tile, top, rows, spec.width, spec.part);
    } else if comptime!(cols > 0) {
        let gate = comptime!(spec.combine.is_gate());
        let start = expert * comptime!(if gate { 2 * spec.width + cols } else { 2 * cols + spec.width });
        #[unroll]
        for i in 0..4usize {
            let column = if gate { column_at(tile * 8 + lane() / 4) } else { output_of(tile, i) };
            let first = comptime!(if gate { i / 2 * spec.width } else { 2 * cols });
            // A gate's padding must come out as zeros.
            added.insert(
                i,
                select(column < spec.width, residual[start + first + column.min(comptime!(spec.width - 1))], 0.0),
            );
        }
    }
    added
}

/// The weight of the norm that `finish` applies to what it feeds, if any.
#[cube]
pub fn read_gain(gain: &[f32], tile: usize, #[comptime] spec: Ending) -> Floats {
    if comptime!(spec.is_normed()) {
        read_fragment(gain, tile, 0usize, 1usize, 0usize, spec.part)
    } else {
        Floats::new(0.0)
    }
}

#[cube]
fn gated(gate: f32, up: f32, #[comptime] combine: Combine) -> f32 {
    if comptime!(combine == Combine::Gate(assay_graph::Activation::Silu)) {
        times(times(gate, ptx::reciprocal(1.0 + ptx::exp2(times(gate, comptime!(-std::f32::consts::LOG2_E))))), up)
    } else {
        crate::activation::activate(gate, up, comptime!(combine.activation()))
    }
}

/// Writes a fragment for tile `tile` and the eight rows from `top`. A whole warp calls this.
#[cube]
pub fn finish(
    sums: Floats,
    factors: Floats,
    residual: Floats,
    gain: Floats,
    tile: usize,
    top: usize,
    rows: usize,
    out: &mut [f32],
    next: &mut [u16],
    squares: &mut [f32],
    #[comptime] spec: Ending,
) {
    let feeds = comptime!(spec.feeds.is_some());
    let mut values = Array::<f32>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        values[i] = if comptime!(spec.adds()) {
            fma(sums.extract(i), factors.extract(i), residual.extract(i))
        } else {
            times(sums.extract(i), factors.extract(i))
        };
    }
    if comptime!(spec.combine.is_gate()) {
        values[0] = gated(values[0], values[2], spec.combine);
        values[1] = gated(values[1], values[3], spec.combine);
        if comptime!(spec.feeds.is_some_and(|operand| operand.stacked)) {
            // The tile is eight neighbours in the operand, so the warp writes one whole line.
            let pair = ptx::transpose(ptx::pack(values[0], values[1], true));
            let block = block_at(top / 8, tile / 16, comptime!(spec.feeds.unwrap()));
            ptx::store_word(ptx::global(&*next) + (block * BLOCK_BYTES + tile % 16 * 128 + lane() * 4) as u64, pair);
        } else {
            let column = column_at(tile * 8 + lane() / 4);
            #[unroll]
            for i in 0..2usize {
                let row = row_of(top, i);
                if row < rows && column < spec.width {
                    if feeds {
                        next[half_at(row, column, comptime!(spec.feeds.unwrap()))] =
                            ptx::pack(values[i], 0.0, true) as u16;
                    } else {
                        out[row * spec.width + column] = values[i];
                    }
                }
            }
        }
    } else {
        #[unroll]
        for i in 0..4usize {
            let row = row_of(top, i);
            let column = output_of(tile, i);
            if row < rows && column < comptime!(spec.part.outputs) {
                out[output_row(row, spec.routed) * spec.width + comptime!(spec.part.first_output) + column] = values[i];
                if feeds {
                    let fed = if comptime!(spec.is_normed()) { times(values[i], gain.extract(i)) } else { values[i] };
                    let bits = ptx::pack(fed, 0.0, true) as u16;
                    next[half_at(row, column, comptime!(spec.feeds.unwrap()))] = bits;
                }
            }
            if comptime!(spec.part.outputs % 16 != 0) {
                values[i] = select(column < comptime!(spec.part.outputs), values[i], 0.0);
            }
        }
        if comptime!(spec.is_normed()) {
            #[unroll]
            for i in 0..2usize {
                let mut sum = fma(values[i], values[i], times(values[i + 2], values[i + 2]));
                #[unroll]
                for step in 0..3u32 {
                    sum += plane_shuffle_xor(sum, comptime!(4u32 << step));
                }
                if lane() < 4 && row_of(top, i) < rows {
                    squares[row_of(top, i) * comptime!(spec.part.tiles) + tile] = sum;
                }
            }
        }
    }
}
