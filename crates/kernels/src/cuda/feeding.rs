//! An op of `Values` that writes the operand of the products after it.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::operand::{CHUNK, Factor, Operand, column_at, half_at};
use super::ptx::pack;
use crate::emit::{Kernel, expand};
use crate::math::{await_earlier, lane, release_next, thread};
use crate::portable::{Values, value};

const THREADS: usize = 128;

/// A thread makes two values. The operand is bf16, and its `Factor::Norm` is as for a product.
#[derive(Clone, Copy, Debug)]
pub struct Feeding {
    pub values: Values,
    pub operand: Operand,
    /// Whether it writes plain rows as well.
    pub plain: bool,
}

impl Feeding {
    pub fn groups(self, rows: usize) -> [usize; 3] {
        [self.operand.width.next_multiple_of(CHUNK).div_ceil(2 * THREADS), rows, 1]
    }
}

impl Kernel for Feeding {
    fn name(&self) -> &'static str {
        "values_operand"
    }

    fn threads(&self) -> usize {
        THREADS
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, feeding, [a, b, c, out, gain, next, squares], [a_width], *self);
    }
}

#[cube]
fn feeding(
    a: &[f32],
    b: &[f32],
    c: &[f32],
    out: &mut [f32],
    gain: &[f32],
    next: &mut [u32],
    squares: &mut [f32],
    a_width: usize,
    #[comptime] spec: Feeding,
) {
    release_next();
    let width = comptime!(spec.operand.width);
    let normed = comptime!(spec.operand.factor != Factor::One);
    let (row, column) = (CUBE_POS_Y as usize, column_at((CUBE_POS_X as usize * THREADS + thread()) * 2));
    let mut gains = Array::<f32>::new(2usize);
    #[unroll]
    for i in 0..2usize {
        gains[i] = if normed { gain[(column + i).min(comptime!(width - 1))] } else { 1f32.runtime() };
    }
    await_earlier();
    let mut pair = Array::<f32>::new(2usize);
    #[unroll]
    for i in 0..2usize {
        let own = value(a, b, c, row, (column + i).min(comptime!(width - 1)), a_width, width, spec.values);
        pair[i] = select(column + i < width, own, 0.0);
    }
    #[unroll]
    for i in 0..comptime!(if spec.plain { 2usize } else { 0 }) {
        if column + i < width {
            out[row * width + column + i] = pair[i];
        }
    }
    if column < width {
        next[half_at(row, column, spec.operand) / 2] = pack(pair[0] * gains[0], pair[1] * gains[1], true);
    }
    if normed {
        // Every fourth lane has a pair of the same 16 columns.
        let mut sum = fma(pair[0], pair[0], pair[1] * pair[1]);
        #[unroll]
        for step in 0..3u32 {
            sum += plane_shuffle_xor(sum, comptime!(4u32 << step));
        }
        if lane() < 4 && column < width {
            squares[row * comptime!(spec.operand.factors()) + column / 16] = sum;
        }
    }
}
