//! Kernels that make each output row from one input row.

use assay_formats::DType;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::THREADS;
use crate::emit::{Kernel, expand};
use crate::math::{across_group, begin, thread};
use crate::table::{self, ENTRY};
use crate::unpack::{row_at, widen};

#[derive(Clone, Copy, Debug)]
pub struct Embed {
    pub dtype: DType,
    pub width: usize,
}

impl Embed {
    pub fn groups(self, rows: usize) -> [usize; 3] {
        [self.width.div_ceil(16 * THREADS), rows, 1]
    }
}

impl Kernel for Embed {
    fn name(&self) -> &'static str {
        "embed_rows"
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, embed, [table, weights, out], [start], *self);
    }
}

#[cube]
fn embed(table: &[u32], weights: &[u16], out: &mut [f32], start: usize, #[comptime] spec: Embed) {
    begin();
    let row = CUBE_POS_Y as usize;
    let column = (CUBE_POS_X as usize * THREADS + thread()) * 16;
    if column < spec.width {
        let at = row_at(start, table::token(table, row), spec.dtype, spec.width);
        let values = widen(weights, at, column, spec.dtype, spec.width);
        #[unroll]
        for i in 0..16usize {
            if column + i < spec.width {
                out[row * spec.width + column + i] = values[i];
            }
        }
    }
}

/// One group a row.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub width: usize,
    pub eps: f32,
    pub threads: usize,
}

impl Kernel for Norm {
    fn name(&self) -> &'static str {
        "norm_rows"
    }

    fn threads(&self) -> usize {
        self.threads
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, norm, [x, gain, out], [], *self);
    }
}

#[cube]
fn norm(x: &[f32], gain: &[f32], out: &mut [f32], #[comptime] spec: Norm) {
    begin();
    let start = CUBE_POS_X as usize * spec.width;
    // Loads go eight at a time, so that they are in flight together.
    let step = comptime!(8 * spec.threads);
    let last = comptime!(spec.width - 1);
    let mut squares = 0f32;
    for first in range_stepped(thread(), spec.width, step) {
        #[unroll]
        for j in 0..8usize {
            let i = first + j * spec.threads;
            let value = select(i < spec.width, x[start + i.min(last)], 0.0);
            squares = fma(value, value, squares);
        }
    }
    let factor = 1.0 / (across_group(squares, false, spec.threads) / comptime!(spec.width as f32) + spec.eps).sqrt();
    for first in range_stepped(thread(), spec.width, step) {
        let mut values = Array::<f32>::new(8usize);
        #[unroll]
        for j in 0..8usize {
            let i = (first + j * spec.threads).min(last);
            values[j] = x[start + i] * factor * gain[i];
        }
        #[unroll]
        for j in 0..8usize {
            if first + j * spec.threads < spec.width {
                out[start + first + j * spec.threads] = values[j];
            }
        }
    }
}

/// Copies the rows that the entries of `wants` start with.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub width: usize,
}

impl Pick {
    pub fn groups(self, rows: usize) -> [usize; 3] {
        [self.width.div_ceil(THREADS), rows, 1]
    }
}

impl Kernel for Pick {
    fn name(&self) -> &'static str {
        "pick_rows"
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, pick, [wants, x, out], [], self.width);
    }
}

#[cube]
fn pick(wants: &[u32], x: &[f32], out: &mut [f32], #[comptime] width: usize) {
    begin();
    let want = CUBE_POS_Y as usize;
    let i = CUBE_POS_X as usize * THREADS + thread();
    if i < width {
        out[want * width + i] = x[wants[want * ENTRY] as usize * width + i];
    }
}
