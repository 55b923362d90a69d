//! Reads the block types whose codes index a grid, NVFP4, and the ternary ones, 16 weights at a time.

use assay_formats::DType;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use crate::grids::{Grid, vector};
use crate::math::from_half;

pub fn reads(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_S | IQ1_M)
        || matches!(dtype, NVFP4 | TQ1_0 | TQ2_0 | Q1_0 | Q2_0)
}

/// Byte `byte` of the block at half `at`.
#[cube]
pub fn byte(w: &[u16], at: usize, byte: usize) -> u32 {
    (u32::cast_from(w[at + byte / 2]) >> (byte % 2 * 8) as u32) & 255
}

#[cube]
fn half(w: &[u16], at: usize) -> u32 {
    u32::cast_from(w[at])
}

/// Small field `i` of the bytes from half `at`, the first in the lowest bits.
#[cube]
fn field(w: &[u16], at: usize, i: usize, #[comptime] bits: usize) -> u32 {
    (half(w, at + i * bits / 16) >> (i * bits % 16) as u32) & comptime!((1u32 << bits) - 1)
}

/// Eight sign bits from seven. The last makes the number of negatives even.
#[cube]
fn even_signs(seven: u32) -> u32 {
    seven | (((0x6996u32 >> ((seven ^ (seven >> 4)) & 15)) & 1) << 7)
}

/// `value`, negated if the lowest bit of `sign` is set.
#[cube]
fn signed(value: f32, sign: u32) -> f32 {
    f32::reinterpret(u32::reinterpret(value) ^ (sign << 31))
}

/// Twice the 4-bit float in the lowest bits of `code`.
#[cube]
fn fp4_level(code: u32) -> f32 {
    signed(f32::cast_from((0xc864_3210u32 >> ((code & 7) * 4)) & 15), code >> 3)
}

#[cube]
fn nvfp4(w: &[u16], at: usize, i: usize, out: &mut Array<f32>) {
    // An 8-bit float is the top of an f16 with one more bit of exponent.
    let code = byte(w, at, i / 16) & 127;
    let scale = select(code == 127, 0.0f32, from_half((code << 7) as u16) * 128.0);
    #[unroll]
    for j in 0..16usize {
        out[j] = scale * fp4_level(byte(w, at + 2 + i / 4, comptime!(j % 8)) >> comptime!(j as u32 / 8 * 4));
    }
}

/// Vector `v` of a block, which has eight values, into its half of `out`.
#[cube]
fn iq2(w: &[u16], at: usize, v: usize, out: &mut Array<f32>, #[comptime] first: usize, #[comptime] dtype: DType) {
    let (levels, signs, scale) = if comptime!(dtype == DType::IQ2_XXS) {
        let group = at + 1 + v / 4 * 4;
        let packed = half(w, group + 2) | (half(w, group + 3) << 16);
        (vector(byte(w, group, v % 4), Grid::Iq2Xxs), even_signs((packed >> (v % 4 * 7) as u32) & 127), packed >> 28)
    } else if comptime!(dtype == DType::IQ2_XS) {
        let code = half(w, at + 1 + v);
        (vector(code & 511, Grid::Iq2Xs), even_signs(code >> 9), field(w, at + 33, v / 2, 4usize))
    } else {
        let index = byte(w, at + 1, v) | (field(w, at + 33, v, 2usize) << 8);
        (vector(index, Grid::Iq2S), byte(w, at + 17, v), field(w, at + 37, v / 2, 4usize))
    };
    let step = from_half(w[at]) * (f32::cast_from(scale) + 0.5) * 0.25;
    #[unroll]
    for j in 0..8usize {
        let level = (0x002b_1908u32 >> (((levels >> comptime!(2 * j as u32)) & 3) * 8)) & 255;
        out[first + j] = signed(step * f32::cast_from(level), signs >> comptime!(j as u32));
    }
}

/// Vector `v` of a block, which has four values, into its quarter of `out`.
#[cube]
fn iq3(w: &[u16], at: usize, v: usize, out: &mut Array<f32>, #[comptime] first: usize, #[comptime] small: bool) {
    let (levels, signs, scale) = if small {
        let packed = half(w, at + 33 + v / 8 * 2) | (half(w, at + 34 + v / 8 * 2) << 16);
        let signs = even_signs((packed >> (v % 8 / 2 * 7) as u32) & 127) >> (v % 2 * 4) as u32;
        (vector(byte(w, at + 1, v), Grid::Iq3Xxs), signs, packed >> 28)
    } else {
        let index = byte(w, at + 1, v) | (field(w, at + 33, v, 1usize) << 8);
        (vector(index, Grid::Iq3S), field(w, at + 37, v, 4usize), field(w, at + 53, v / 8, 4usize))
    };
    let step = from_half(w[at]) * f32::cast_from(2 * scale + 1);
    #[unroll]
    for j in 0..4usize {
        let code = (levels >> comptime!(4 * j as u32)) & 7;
        // The top level of IQ3_XXS lies half a step further out.
        let level =
            if small { select(code == 7, 15.5f32, f32::cast_from(2 * code + 1)) } else { f32::cast_from(2 * code + 1) };
        out[first + j] = signed(step * level, signs >> comptime!(j as u32));
    }
}

#[cube]
fn iq1(w: &[u16], at: usize, v: usize, out: &mut Array<f32>, #[comptime] first: usize, #[comptime] small: bool) {
    let (factor, scale, index, down) = if small {
        let group = half(w, at + 17 + v / 4);
        (w[at], group >> 12, byte(w, at + 1, v) | (((group >> (v % 4 * 3) as u32) & 7) << 8), group >> 15)
    } else {
        // The factor is spread over the top nibbles of the four halves of scales.
        let low = (half(w, at + 24) >> 12) | ((half(w, at + 25) >> 12) << 4);
        let factor = low | ((half(w, at + 26) >> 12) << 8) | (half(w, at + 27) & 0xf000);
        let high = field(w, at + 16, v, 4usize);
        (
            factor as u16,
            half(w, at + 24 + v / 8) >> (v % 8 / 2 * 3) as u32,
            byte(w, at, v) | ((high & 7) << 8),
            high >> 3,
        )
    };
    let (levels, step) = (vector(index, Grid::Iq1), from_half(factor) * f32::cast_from(2 * (scale & 7) + 1));
    let offset = select(down == 0, -0.875f32, -1.125f32);
    #[unroll]
    for j in 0..8usize {
        out[first + j] = step * (f32::cast_from((levels >> comptime!(2 * j as u32)) & 3) + offset);
    }
}

/// Weight `i` of a ternary or binary block, before its factor.
#[cube]
fn ternary(w: &[u16], at: usize, i: usize, #[comptime] dtype: DType) -> f32 {
    let code = if comptime!(dtype == DType::Q1_0) {
        2 * field(w, at + 1, i, 1usize)
    } else if comptime!(dtype == DType::Q2_0) {
        field(w, at + 1, i, 2usize)
    } else if comptime!(dtype == DType::TQ2_0) {
        (byte(w, at, i / 128 * 32 + i % 32) >> (i % 128 / 32 * 2) as u32) & 3
    } else {
        // A byte is a fraction whose digits in base 3 are the weights. The bytes come in runs of 32, 16 and 4.
        let place = select(i < 160, i % 32, select(i < 240, 32 + i % 16, 48 + i % 4));
        let digit = select(i < 160, i / 32, select(i < 240, i / 16 - 10, i % 16 / 4)) as u32;
        let power = select(digit == 4, 81u32, (0x1b09_0301u32 >> ((digit & 3) * 8)) & 255);
        (((byte(w, at, place) * power) & 255) * 3) >> 8
    };
    f32::cast_from(code) - 1.0
}

/// The 16 weights from column `column`, a multiple of 16, of the row that `row_at` gave.
#[cube]
pub fn widen(w: &[u16], row: usize, column: usize, out: &mut Array<f32>, #[comptime] dtype: DType) {
    let (block, i) = (column / comptime!(dtype.block_len()), column % comptime!(dtype.block_len()));
    let at = row + block * comptime!(dtype.block_bytes() / 2);
    if comptime!(dtype == DType::NVFP4) {
        nvfp4(w, at, i, out);
    } else if comptime!(matches!(dtype, DType::IQ3_S | DType::IQ3_XXS)) {
        #[unroll]
        for part in 0..4usize {
            iq3(w, at, i / 4 + part, out, comptime!(4 * part), comptime!(dtype == DType::IQ3_XXS));
        }
    } else if comptime!(matches!(dtype, DType::IQ2_S | DType::IQ2_XS | DType::IQ2_XXS)) {
        iq2(w, at, i / 8, out, 0usize, dtype);
        iq2(w, at, i / 8 + 1, out, 8usize, dtype);
    } else if comptime!(matches!(dtype, DType::IQ1_S | DType::IQ1_M)) {
        iq1(w, at, i / 8, out, 0usize, comptime!(dtype == DType::IQ1_S));
        iq1(w, at, i / 8 + 1, out, 8usize, comptime!(dtype == DType::IQ1_S));
    } else {
        let factor = from_half(w[at + comptime!(ternary_factor(dtype))]);
        #[unroll]
        for j in 0..16usize {
            out[j] = factor * ternary(w, at, i + j, dtype);
        }
    }
}

/// The half that holds a block's factor.
fn ternary_factor(dtype: DType) -> usize {
    match dtype {
        DType::Q1_0 | DType::Q2_0 => 0,
        DType::TQ1_0 | DType::TQ2_0 => dtype.block_bytes() / 2 - 1,
        _ => unreachable!("{dtype} has no GPU kernel"),
    }
}
