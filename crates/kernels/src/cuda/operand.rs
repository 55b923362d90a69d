//! The input of a product: 16-bit activations, in the order in which matrix instructions take them.
//!
//! Columns go in chunks of 128. Lane `t` of each row takes columns `32 * t` to `32 * t + 32` of a chunk, as 16 pairs,
//! so that its weights share one scale. A block is eight rows of one chunk.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::ptx::{self, pack};
use crate::emit::{Kernel, expand};
use crate::math::{Floats, Quad, across_group, begin, inverse, thread, unit_of};

pub const CHUNK: usize = 128;
pub const BLOCK_BYTES: usize = 8 * CHUNK * 2;
/// Blocks of one chunk that lie together in a stacked operand.
pub const STACK: usize = 32;

/// What each row of an operand is still to be multiplied by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factor {
    One,
    /// A number for each row. Such an operand is f16, and all others are bf16.
    Unit,
    /// The rest of a norm. Each row has a sum of squares for each 16 columns.
    Norm {
        eps: f32,
    },
}

/// Columns past `width` hold zeros, up to a multiple of 256.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operand {
    pub width: usize,
    /// Whether it is for `wgmma`, which reads many rows of a chunk from shared memory.
    pub stacked: bool,
    pub factor: Factor,
}

impl Operand {
    pub fn chunks(self) -> usize {
        self.width.next_multiple_of(2 * CHUNK) / CHUNK
    }

    pub fn bytes(self, rows: usize) -> usize {
        rows.div_ceil(8).next_multiple_of(if self.stacked { STACK } else { 1 }) * self.chunks() * BLOCK_BYTES
    }

    pub fn bfloat(self) -> bool {
        self.factor != Factor::Unit
    }

    /// Numbers that make up the factor of a row.
    pub fn factors(self) -> usize {
        match self.factor {
            Factor::One => 0,
            Factor::Unit => 1,
            Factor::Norm { .. } => self.width.div_ceil(16),
        }
    }

    /// The index of a value, in halves.
    pub fn at(self, row: usize, column: usize) -> usize {
        half_at(row, column, self)
    }
}

/// The block that holds a chunk of the eight rows numbered `eight`.
#[cube]
pub fn block_at(eight: usize, chunk: usize, #[comptime] operand: Operand) -> usize {
    let stack = comptime!(if operand.stacked { STACK } else { 1 });
    (eight / stack * comptime!(operand.chunks()) + chunk) * stack + eight % stack
}

#[cube]
pub fn half_at(row: usize, column: usize, #[comptime] operand: Operand) -> usize {
    let lane = row % 8 * 4 + column % CHUNK / 32;
    let pair = column % 32 / 2;
    let word = if operand.stacked { pair * 32 + lane } else { pair / 4 * 128 + lane * 4 + pair % 4 };
    block_at(row / 8, column / CHUNK, operand) * comptime!(BLOCK_BYTES / 2) + word * 2 + column % 2
}

/// The column at place `place` in the order of the matrix instructions.
#[cube]
pub fn column_at(place: usize) -> usize {
    place / CHUNK * CHUNK + place % 8 / 2 * 32 + place % CHUNK / 8 * 2 + place % 2
}

/// Makes an operand from plain rows, through a norm if it has an `eps`. One group a row.
#[derive(Clone, Copy, Debug)]
pub struct Prepare {
    pub operand: Operand,
    pub eps: Option<f32>,
    /// Whether it writes the norm's plain rows as well.
    pub plain: bool,
}

impl Kernel for Prepare {
    fn name(&self) -> &'static str {
        if self.eps.is_some() { "norm_operand" } else { "matmul_operand" }
    }

    fn threads(&self) -> usize {
        if self.operand.width > 8192 { 1024 } else { 256 }
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, prepare, [x, gain, out, factors, plain], [], *self);
    }
}

/// Four values of a row from `column`, a multiple of 4. Those past its end are zeros.
#[cube]
fn read_four(rows: &[f32], row: usize, column: usize, #[comptime] width: usize) -> Floats {
    let mut four = Floats::new(0.0);
    if comptime!(width % 4 == 0) {
        four =
            rows.as_vectorized().with_vector_size::<Const<4>>()[(row * width + column.min(comptime!(width - 4))) / 4];
    }
    #[unroll]
    for j in 0..4usize {
        let value = if comptime!(width % 4 == 0) {
            four.extract(j)
        } else {
            rows[row * width + (column + j).min(comptime!(width - 1))]
        };
        four.insert(j, select(column + j < width, value, 0.0));
    }
    four
}

#[cube]
fn prepare(
    x: &[f32],
    gain: &[f32],
    out: &mut [u32],
    factors: &mut [f32],
    plain: &mut [f32],
    #[comptime] spec: Prepare,
) {
    begin();
    let threads = comptime!(spec.threads());
    let width = comptime!(spec.operand.width);
    let turns = comptime!(width.div_ceil(8 * threads));
    let row = CUBE_POS_X as usize;
    // A thread takes eight columns at a time.
    let mut values = Array::<f32>::new(comptime!(8 * turns));
    let mut squares = 0f32;
    let mut size = 0f32;
    #[unroll]
    for i in 0..comptime!(2 * turns) {
        let column = (i / 2 * threads + thread()) * 8 + i % 2 * 4;
        let four = read_four(x, row, column, width);
        let gains =
            if comptime!(spec.eps.is_some()) { read_four(gain, 0usize, column, width) } else { Floats::new(1.0) };
        #[unroll]
        for j in 0..4usize {
            squares = fma(four.extract(j), four.extract(j), squares);
            values[4 * i + j] = four.extract(j) * gains.extract(j);
            size = size.max(values[4 * i + j].abs());
        }
    }
    let mut factor = 1f32;
    if comptime!(spec.eps.is_some()) {
        let mean = across_group(squares, false, threads) / comptime!(width as f32);
        factor = 1.0 / (mean + comptime!(spec.eps.unwrap_or(0.0))).sqrt();
    }
    #[unroll]
    for i in 0..comptime!(if spec.plain { 8 * turns } else { 0 }) {
        let column = (i / 8 * threads + thread()) * 8 + i % 8;
        if column < width {
            plain[row * width + column] = values[i] * factor;
        }
    }
    if comptime!(!spec.operand.bfloat()) {
        // Far below f16's largest value, and far enough above its smallest for rows with outliers.
        let unit = unit_of(across_group(size, true, threads) / 4096.0);
        if thread() == 0 {
            factors[row] = unit * factor;
        }
        factor = inverse(unit);
    }
    #[unroll]
    for turn in 0..turns {
        let column = (turn * threads + thread()) * 8;
        let mut pairs = Quad::empty();
        #[unroll]
        for j in 0..4usize {
            let at = comptime!(8 * turn + 2 * j);
            pairs.insert(j, pack(values[at] * factor, values[at + 1] * factor, comptime!(spec.operand.bfloat())));
        }
        if column < width {
            let start = half_at(row, column, spec.operand) / 2;
            if spec.operand.stacked {
                #[unroll]
                for j in 0..4usize {
                    out[start + 32 * j] = pairs.extract(j);
                }
            } else {
                ptx::store_quad(ptx::global(&*out) + start as u64 * 4, pairs);
            }
        }
    }
}
