//! Ops that make each value of the output on its own, and the norm of single heads.

use assay_graph::Activation;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::{THREADS, WARPS};
use crate::activation::activate;
use crate::emit::{Kernel, expand};
use crate::math::{await_earlier, lane, release_next, thread, warp, warp_sum};

/// Values that a thread makes. With one, a prompt would wait on the starts of its many groups.
const OWNED: usize = 4;

/// Reads up to three inputs `a`, `b` and `c`, of which a small table may be one. Its words are the widths of `a` and
/// of the output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Values {
    /// With its bias, if any, in `b`.
    Affine {
        scale: f32,
        biased: bool,
    },
    Add,
    Gate(Activation),
    Softcap(f32),
    /// One part of a gather. For each column of the output, `b` holds a column of `a`, or -1 to write nothing.
    Gather,
    /// Sums this many streams of `a` by the coefficients `b`.
    Read(usize),
    /// Mixes this many streams of `a` by the coefficients `b`, and adds the block `c`.
    Write(usize),
    /// Sums the outputs `a` of this many experts by the shares in the routes `b`.
    Shares(usize),
}

impl Values {
    pub fn groups(width: usize, rows: usize) -> [usize; 3] {
        [width.div_ceil(OWNED * THREADS), rows, 1]
    }

    fn number(self) -> f32 {
        match self {
            Self::Affine { scale: number, .. } | Self::Softcap(number) => number,
            _ => 0.0,
        }
    }

    fn count(self) -> usize {
        match self {
            Self::Read(count) | Self::Write(count) | Self::Shares(count) => count,
            _ => 0,
        }
    }

    fn activation(self) -> Option<Activation> {
        if let Self::Gate(activation) = self { Some(activation) } else { None }
    }
}

impl Kernel for Values {
    fn name(&self) -> &'static str {
        match self {
            Self::Affine { .. } => "affine_values",
            Self::Add => "add_values",
            Self::Gate(_) => "gate_values",
            Self::Softcap(_) => "softcap_values",
            Self::Gather => "gather_values",
            Self::Read(_) | Self::Write(_) => "hyper_connection_mix",
            Self::Shares(_) => "experts_sum",
        }
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, values, [a, b, c, out], [a_width, width], *self);
    }
}

/// The sum of `count` values of `a`, `a_step` apart, each times a value of `b`.
#[cube]
fn blend(
    a: &[f32],
    a_at: usize,
    a_step: usize,
    b: &[f32],
    b_at: usize,
    b_step: usize,
    #[comptime] count: usize,
) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for j in 0..count {
        sum = fma(a[a_at + j * a_step], b[b_at + j * b_step], sum);
    }
    sum
}

/// Value `i` of a row of the output, for all but a gather.
#[cube]
pub(crate) fn value(
    a: &[f32],
    b: &[f32],
    c: &[f32],
    row: usize,
    i: usize,
    a_width: usize,
    width: usize,
    #[comptime] spec: Values,
) -> f32 {
    let at = row * width + i;
    let number = comptime!(spec.number());
    let count = comptime!(spec.count());
    let coefficients = row * comptime!(count * (count + 2));
    if comptime!(matches!(spec, Values::Affine { biased: true, .. })) {
        fma(a[at], number, b[i])
    } else if comptime!(matches!(spec, Values::Affine { .. })) {
        a[at] * number
    } else if comptime!(spec == Values::Add) {
        a[at] + b[at]
    } else if comptime!(spec.activation().is_some()) {
        activate(a[row * a_width + i / (width / a_width)], b[at], comptime!(spec.activation().expect("this is a gate")))
    } else if comptime!(matches!(spec, Values::Softcap(_))) {
        // Infinity is an error upstream, and must not come out as a plausible logit.
        let finite = u32::reinterpret(a[at]) & 0x7f80_0000 != 0x7f80_0000;
        select(finite, number * (a[at] / number).clamp(-20.0, 20.0).tanh(), a[at])
    } else if comptime!(matches!(spec, Values::Read(_))) {
        blend(a, row * a_width + i, width, b, coefficients, 1usize, count)
    } else if comptime!(matches!(spec, Values::Write(_))) {
        let size = width / count;
        let mixed = blend(a, row * width + i % size, size, b, coefficients + 2 * count + i / size, count, count);
        fma(b[coefficients + count + i / size], c[row * size + i % size], mixed)
    } else {
        blend(a, row * a_width + i, width, b, (2 * row + 1) * count, 1usize, count)
    }
}

#[cube]
fn values(a: &[f32], b: &[f32], c: &[f32], out: &mut [f32], a_width: usize, width: usize, #[comptime] spec: Values) {
    release_next();
    let (row, first) = (CUBE_POS_Y as usize, CUBE_POS_X as usize * comptime!(OWNED * THREADS) + thread());
    let gathers = comptime!(spec == Values::Gather);
    let mut columns = Array::<f32>::new(OWNED);
    #[unroll]
    for j in 0..OWNED {
        columns[j] = if gathers { b[(first + j * THREADS).min(width - 1)] } else { 0f32.runtime() };
    }
    await_earlier();
    let mut made = Array::<f32>::new(OWNED);
    #[unroll]
    for j in 0..OWNED {
        made[j] = if gathers {
            a[row * a_width + usize::cast_from(columns[j].max(0.0))]
        } else {
            value(a, b, c, row, (first + j * THREADS).min(width - 1), a_width, width, spec)
        };
    }
    #[unroll]
    for j in 0..OWNED {
        if first + j * THREADS < width && columns[j] >= 0.0 {
            out[row * width + first + j * THREADS] = made[j];
        }
    }
}

/// A warp takes `size` values of a row. It norms them if they are one of the first `heads`, and copies them otherwise.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorm {
    pub size: usize,
    pub eps: f32,
}

impl HeadNorm {
    pub fn groups(self, width: usize, rows: usize) -> [usize; 3] {
        [width.div_ceil(self.size * WARPS), rows, 1]
    }
}

impl Kernel for HeadNorm {
    fn name(&self) -> &'static str {
        "norm_heads"
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, head_norm, [x, gain, out], [heads, width], *self);
    }
}

#[cube]
fn head_norm(x: &[f32], gain: &[f32], out: &mut [f32], heads: usize, width: usize, #[comptime] spec: HeadNorm) {
    release_next();
    let head = CUBE_POS_X as usize * WARPS + warp();
    let row = CUBE_POS_Y as usize * width;
    let (first, end) = (head * spec.size + lane(), ((head + 1) * spec.size).min(width));
    let owned = comptime!(spec.size.div_ceil(32));
    let mut gains = Array::<f32>::new(owned);
    #[unroll]
    for j in 0..owned {
        gains[j] = gain[(first + 32 * j).min(heads * spec.size - 1)];
    }
    await_earlier();
    let mut values = Array::<f32>::new(owned);
    let mut squares = 0f32;
    #[unroll]
    for j in 0..owned {
        values[j] = select(first + 32 * j < end, x[row + (first + 32 * j).min(width - 1)], 0.0);
        squares = fma(values[j], values[j], squares);
    }
    let factor = 1.0 / (warp_sum::<f32>(squares) / comptime!(spec.size as f32) + spec.eps).sqrt();
    #[unroll]
    for j in 0..owned {
        if first + 32 * j < end {
            out[row + first + 32 * j] = select(head < heads, values[j] * factor * gains[j], values[j]);
        }
    }
}
