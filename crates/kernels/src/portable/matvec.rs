//! A matrix product by dot products. Each warp reads pairs of rows of weights once, for up to eight rows of a step.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::WARPS;
use crate::emit::{Kernel, expand};
use crate::math::{begin, lane, warp, warp_sum};
use crate::product::{Product, finish, input_row, weights};

/// Neither `rows` nor `pairs` changes a row's arithmetic.
#[derive(Clone, Copy, Debug)]
pub struct MatVec {
    pub product: Product,
    /// Rows of the step that a group takes: 1 if the product is routed.
    pub rows: usize,
    /// Pairs of rows of weights that share a warp's loads of the input.
    pub pairs: usize,
}

impl MatVec {
    /// Columns of the output that a pair makes.
    fn per_pair(self) -> usize {
        if self.product.combine.is_gate() { 1 } else { 2 }
    }

    pub fn groups(self, count: usize, rows: usize) -> [usize; 3] {
        [count.div_ceil(self.per_pair() * self.pairs * WARPS), rows.div_ceil(self.rows), self.product.stack.slots]
    }
}

impl Kernel for MatVec {
    fn name(&self) -> &'static str {
        if self.product.aligned { "matmul_wide_dots" } else { "matmul_dots" }
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, matvec, [a, b, x, routes, added, out], [a_start, b_start, count, first, width, rows], *self);
    }
}

/// Value `k + i` of the row at `start`. Past the row's end any finite value will do, since it meets a zero.
#[cube]
fn input(x: &[f32], start: usize, k: usize, #[comptime] i: usize, #[comptime] spec: Product) -> f32 {
    if spec.aligned {
        x.as_vectorized().with_vector_size::<Const<4>>()[(start + k) / 4 + i / 4].extract(comptime!(i % 4))
    } else if comptime!(spec.cols % 16 == 0) {
        x[start + k + i]
    } else {
        x[start + (k + i).min(comptime!(spec.cols - 1))]
    }
}

#[cube]
fn matvec(
    a: &[u16],
    b: &[u16],
    x: &[f32],
    routes: &[f32],
    added: &[f32],
    out: &mut [f32],
    a_start: usize,
    b_start: usize,
    count: usize,
    first: usize,
    width: usize,
    rows: usize,
    #[comptime] spec: MatVec,
) {
    begin();
    let product = comptime!(spec.product);
    let per_pair = comptime!(spec.per_pair());
    let slots = comptime!(product.stack.slots);
    let left = (CUBE_POS_X as usize * WARPS + warp()) * comptime!(per_pair * spec.pairs);
    let (top, slot) = (CUBE_POS_Y as usize * spec.rows, CUBE_POS_Z as usize);
    if left >= count {
        terminate!();
    }
    let matrix = if comptime!(product.stack.routed) {
        usize::cast_from(routes[top * 2 * slots + slot]).min(comptime!(product.stack.matrices - 1))
    } else {
        slot
    };

    let mut sums = Array::<f32>::new(comptime!(2 * spec.pairs * spec.rows));
    #[unroll]
    for i in 0..comptime!(2 * spec.pairs * spec.rows) {
        sums[i] = 0.0;
    }
    for k in range_stepped(lane() * 16, product.cols, 512usize) {
        #[unroll]
        for pair in 0..spec.pairs {
            let column = left + pair * per_pair;
            let a_values = weights(a, a_start, matrix * count + column.min(count - 1), k, 0usize, product);
            let b_values =
                weights(b, b_start, matrix * count + (column + per_pair - 1).min(count - 1), k, 1usize, product);
            #[unroll]
            for r in 0..spec.rows {
                let start = input_row((top + r).min(rows - 1) * slots + slot, product) * product.cols;
                let at = comptime!(2 * (r * spec.pairs + pair));
                #[unroll]
                for i in 0..16usize {
                    let value = input(x, start, k, i, product);
                    sums[at] = fma(a_values[i], value, sums[at]);
                    sums[at + 1] = fma(b_values[i], value, sums[at + 1]);
                }
            }
        }
    }

    // Each lane keeps one value of the output, so that all are finished together.
    let per_row = comptime!(per_pair * spec.pairs);
    let mut sum = 0f32;
    let mut other = 0f32;
    #[unroll]
    for i in 0..comptime!(2 * spec.pairs * spec.rows) {
        let total = warp_sum::<f32>(sums[i]);
        if comptime!(per_pair == 1 && i % 2 == 1) {
            other = select(lane() == i / 2, total, other);
        } else {
            sum = select(lane() == i * per_pair / 2, total, sum);
        }
    }
    let (row, column) = (top + lane() / per_row, left + lane() % per_row);
    if lane() < comptime!(per_row * spec.rows) && row < rows && column < count {
        let at = (row * slots + slot) * width + first + column;
        out[at] = finish(sum, other, added, at, matrix, column, count, product);
    }
}
