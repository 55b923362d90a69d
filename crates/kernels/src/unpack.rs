//! Reads weights as files store them, 16 at a time. This is all that GPU kernels know of each block type.
//!
//! Blocks are only 2-byte aligned, so weights are addressed in 16-bit halves.

use assay_formats::{DType, FP4_LEVELS, IQ4_LEVELS};
use cubecl::prelude::*;
use cubecl_core as cubecl;

use crate::coded;
use crate::math::{Quad, from_half};

/// How a block type's codes become weights: `factor * (scale - scale_zero) * (code - zero) + min_factor * min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Coding {
    pub bits: usize,
    pub zero: u32,
    /// Weights that share a scale: 16 or 32.
    pub group: usize,
    pub has_min: bool,
    /// Bits that hold a scale or a minimum, rounded up to 4 or 8. With 0, both are always 1.
    pub scale_bits: usize,
    pub scale_zero: u32,
    /// If set, a 4-bit code stands for its byte of these words.
    pub levels: Option<[u32; 4]>,
}

pub fn coding(dtype: DType) -> Option<Coding> {
    let (bits, zero, group, has_min, scale_bits, scale_zero) = match dtype {
        DType::Q4_0 => (4, 8, 32, false, 0, 0),
        DType::Q4_1 => (4, 0, 32, true, 0, 0),
        DType::Q5_0 => (5, 16, 32, false, 0, 0),
        DType::Q5_1 => (5, 0, 32, true, 0, 0),
        DType::Q8_0 => (8, 128, 32, false, 0, 0),
        DType::Q2_K => (2, 0, 16, true, 4, 0),
        DType::Q3_K => (3, 4, 16, false, 8, 32),
        DType::Q4_K => (4, 0, 32, true, 8, 0),
        DType::Q5_K => (5, 0, 32, true, 8, 0),
        DType::Q6_K => (6, 32, 16, false, 8, 128),
        DType::IQ4_NL | DType::MXFP4 => (4, 128, 32, false, 0, 0),
        DType::IQ4_XS => (4, 128, 32, false, 8, 32),
        _ => return None,
    };
    let table = match dtype {
        DType::IQ4_NL | DType::IQ4_XS => Some(IQ4_LEVELS),
        DType::MXFP4 => Some(FP4_LEVELS),
        _ => None,
    };
    let bytes = table.map(|table| table.map(|level| level as u8 ^ 128));
    let levels = bytes.map(|bytes| std::array::from_fn(|i| u32::from_le_bytes(bytes.as_chunks().0[i])));
    Some(Coding { bits, zero, group, has_min, scale_bits, scale_zero, levels })
}

/// Whether GPU kernels can read this type.
pub fn unpacks(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16) || coding(dtype).is_some() || coded::reads(dtype)
}

/// Sixteen weights of a block, with a byte for each code.
#[derive(CubeType)]
pub struct Codes {
    pub codes: Quad,
    pub factor: f32,
    pub min_factor: f32,
    pub scale: u32,
    pub min: u32,
}

#[cube]
fn word(w: &[u16], at: usize) -> u32 {
    u32::cast_from(w[at]) | (u32::cast_from(w[at + 1]) << 16)
}

/// Four words. If they are `aligned` to 8 bytes, that takes two loads and not eight.
#[cube]
fn words(w: &[u16], at: usize, #[comptime] aligned: bool) -> Quad {
    let mut out = Quad::empty();
    #[unroll]
    for j in 0..4usize {
        if aligned {
            let pair = w.as_vectorized().with_vector_size::<Const<4>>()[at / 4 + j / 2];
            out.insert(j, Vector::<u32, Const<2>>::reinterpret(pair).extract(comptime!(j % 2)));
        } else {
            out.insert(j, word(w, at + 2 * j));
        }
    }
    out
}

/// Field `i` of `bits` bits. A run of `run` bytes holds its first `run` fields in the lowest bits of each byte, the
/// next `run` above them, and so on.
#[cube]
fn field(w: &[u16], at: usize, i: usize, #[comptime] bits: usize, #[comptime] run: usize) -> u32 {
    let per_run = comptime!(run * 8 / bits);
    let byte = i / per_run * run + i % run;
    (u32::cast_from(w[at + byte / 2]) >> (byte % 2 * 8 + i % per_run / run * bits) as u32)
        & comptime!((1u32 << bits) - 1)
}

/// Fields `i` to `i + 16`, a byte each, moved up by `up` bits.
#[cube]
fn fields(
    w: &[u16],
    at: usize,
    i: usize,
    #[comptime] bits: usize,
    #[comptime] run: usize,
    #[comptime] up: u32,
) -> Quad {
    fields_of(w, at, i, bits, run, false) << Quad::new(up)
}

#[cube]
fn fields_of(
    w: &[u16],
    at: usize,
    i: usize,
    #[comptime] bits: usize,
    #[comptime] run: usize,
    #[comptime] aligned: bool,
) -> Quad {
    let per_run = comptime!(run * 8 / bits);
    let packed = words(w, at + (i / per_run * run + i % run) / 2, aligned);
    (packed >> Quad::new((i % per_run / run * bits) as u32)) & Quad::new(comptime!(((1u32 << bits) - 1) * 0x0101_0101))
}

/// Four bytes of fifth bits, then the low nibbles.
#[cube]
fn five_bits(w: &[u16], at: usize, i: usize) -> Quad {
    let fifth = u32::cast_from(w[at + i / 16]);
    let mut high = Quad::empty();
    #[unroll]
    for j in 0..4usize {
        // The product moves bit `b` of a nibble to bit 4 of byte `b`.
        high.insert(j, (((fifth >> comptime!(4 * j as u32)) & 15) * 0x0204_0810) & 0x1010_1010);
    }
    fields(w, at + 2, i, 4usize, 16usize, 0u32) | high
}

#[cube]
fn unscaled(codes: Quad, w: &[u16], at: usize, #[comptime] has_min: bool) -> Codes {
    let min_factor = from_half(w[at + comptime!(usize::from(has_min))]);
    Codes { codes, factor: from_half(w[at]), min_factor, scale: 1u32.runtime(), min: 1u32.runtime() }
}

/// Q4_K and Q5_K start alike: two factors, then eight 6-bit scales and eight 6-bit minimums in 12 bytes.
#[cube]
fn scale_and_min(codes: Quad, head: Quad, i: usize) -> Codes {
    let shift = (i / 32 % 4 * 8) as u32;
    let (first, second, third) =
        (head.extract(1usize) >> shift, head.extract(2usize) >> shift, head.extract(3usize) >> shift);
    let scale = select(i < 128, first & 63, (third & 15) | ((first >> 2) & 48));
    let min = select(i < 128, second & 63, ((third >> 4) & 15) | ((second >> 2) & 48));
    let factors = head.extract(0usize);
    Codes { codes, factor: from_half(factors as u16), min_factor: -from_half((factors >> 16) as u16), scale, min }
}

/// Its blocks have 17 bytes, so `first` counts bytes.
#[cube]
fn mxfp4(w: &[u16], first: usize, i: usize) -> Codes {
    let mut codes = Quad::new(0u32);
    #[unroll]
    for j in 0..16usize {
        let code = (coded::byte(w, 0usize, first + 1 + j) >> (i / 4) as u32) & 15;
        codes.insert(comptime!(j / 4), codes.extract(comptime!(j / 4)) | (code << comptime!(j as u32 % 4 * 8)));
    }
    let factor = f32::reinterpret(coded::byte(w, 0usize, first) << 23) * 0.5;
    Codes { codes, factor, min_factor: 0f32.runtime(), scale: 1u32.runtime(), min: 1u32.runtime() }
}

#[cube]
fn level(code: u32, #[comptime] coding: Coding) -> u32 {
    if comptime!(coding.levels.is_some()) {
        let words = comptime!(coding.levels.unwrap_or_default());
        let low = select((code & 4) == 0, comptime!(words[0]), comptime!(words[1]));
        let high = select((code & 4) == 0, comptime!(words[2]), comptime!(words[3]));
        (select((code & 8) == 0, low, high) >> ((code & 3) * 8)) & 255
    } else {
        code
    }
}

/// The 16 weights from column `column`, a multiple of 16, of the row that starts at `row`.
#[cube]
pub fn unpack(w: &[u16], row: usize, column: usize, #[comptime] dtype: DType) -> Codes {
    unpack_from(w, row, column, dtype, false)
}

#[cube]
fn unpack_from(w: &[u16], row: usize, column: usize, #[comptime] dtype: DType, #[comptime] aligned: bool) -> Codes {
    let len = comptime!(dtype.block_len());
    let at = row + column / len * comptime!(dtype.block_bytes() / 2);
    let i = column % len;
    if comptime!(matches!(dtype, DType::Q4_0 | DType::IQ4_NL)) {
        unscaled(fields(w, at + 1, i, 4usize, 16usize, 0u32), w, at, false)
    } else if comptime!(dtype == DType::IQ4_XS) {
        let scale = field(w, at + 2, i / 32, 4usize, 1usize) | (field(w, at + 1, i / 32, 2usize, 1usize) << 4);
        let codes = fields(w, at + 4, i, 4usize, 16usize, 0u32);
        Codes { codes, factor: from_half(w[at]), min_factor: 0f32.runtime(), scale, min: 0u32.runtime() }
    } else if comptime!(dtype == DType::MXFP4) {
        mxfp4(w, row + column / 32 * 17, i)
    } else if comptime!(dtype == DType::Q4_1) {
        unscaled(fields(w, at + 2, i, 4usize, 16usize, 0u32), w, at, true)
    } else if comptime!(dtype == DType::Q5_0) {
        unscaled(five_bits(w, at + 1, i), w, at, false)
    } else if comptime!(dtype == DType::Q5_1) {
        unscaled(five_bits(w, at + 2, i), w, at, true)
    } else if comptime!(dtype == DType::Q8_0) {
        unscaled(fields(w, at + 1, i, 8usize, 32usize, 0u32) ^ Quad::new(0x8080_8080u32), w, at, false)
    } else if comptime!(dtype == DType::Q2_K) {
        let both = field(w, at, i / 16, 8usize, 16usize);
        let codes = fields(w, at + 8, i, 2usize, 32usize, 0u32);
        Codes {
            codes,
            factor: from_half(w[at + 40]),
            min_factor: -from_half(w[at + 41]),
            scale: both & 15,
            min: both >> 4,
        }
    } else if comptime!(dtype == DType::Q3_K) {
        let codes = fields(w, at + 16, i, 2usize, 32usize, 0u32) | fields(w, at, i, 1usize, 32usize, 2u32);
        let scale = field(w, at + 48, i / 16, 4usize, 8usize) | (field(w, at + 52, i / 16, 2usize, 4usize) << 4);
        Codes { codes, factor: from_half(w[at + 54]), min_factor: 0f32.runtime(), scale, min: 0u32.runtime() }
    } else if comptime!(dtype == DType::Q4_K) {
        scale_and_min(fields_of(w, at + 8, i, 4usize, 32usize, aligned), words(w, at, aligned), i)
    } else if comptime!(dtype == DType::Q5_K) {
        let fifth = fields_of(w, at + 8, i, 1usize, 32usize, aligned) << Quad::new(4u32);
        scale_and_min(fields_of(w, at + 24, i, 4usize, 32usize, aligned) | fifth, words(w, at, aligned), i)
    } else {
        comptime!(assert_eq!(dtype, DType::Q6_K));
        let codes = fields(w, at, i, 4usize, 64usize, 0u32) | fields(w, at + 64, i, 2usize, 32usize, 4u32);
        let scale = field(w, at + 96, i / 16, 8usize, 16usize) ^ 128;
        Codes { codes, factor: from_half(w[at + 104]), min_factor: 0f32.runtime(), scale, min: 0u32.runtime() }
    }
}

/// Where row `row` starts, in a matrix that starts at `start`.
#[cube]
pub fn row_at(start: usize, row: usize, #[comptime] dtype: DType, #[comptime] cols: usize) -> usize {
    // MXFP4's blocks have an odd size, so its rows are addressed in bytes.
    let unit = comptime!(if dtype == DType::MXFP4 { 1usize } else { 2 });
    start * comptime!(2 / unit) + row * comptime!(dtype.bytes_for(cols) / unit)
}

/// The values of 16 weights, as `unpack` addresses them. Columns past `cols` are zero.
#[cube]
pub fn widen(w: &[u16], row: usize, column: usize, #[comptime] dtype: DType, #[comptime] cols: usize) -> Array<f32> {
    widen_from(w, row, column, dtype, cols, false)
}

/// The same, with wider loads if the matrix is `aligned`: it starts on 8 bytes, and `cols` is a multiple of 16.
#[cube]
pub fn widen_from(
    w: &[u16],
    row: usize,
    column: usize,
    #[comptime] dtype: DType,
    #[comptime] cols: usize,
    #[comptime] aligned: bool,
) -> Array<f32> {
    let mut out = Array::<f32>::new(16usize);
    if comptime!(coded::reads(dtype)) {
        coded::widen(w, row, column, &mut out, dtype);
    } else if comptime!(dtype.is_quantized()) {
        let coding = comptime!(coding(dtype).expect("the planner asks only for types that unpack"));
        let part = unpack_from(w, row, column, dtype, aligned);
        let scale = part.factor * (f32::cast_from(part.scale) - comptime!(coding.scale_zero as f32));
        let offset = if comptime!(coding.has_min) {
            part.min_factor * f32::cast_from(part.min)
        } else {
            scale * comptime!(-(coding.zero as f32))
        };
        #[unroll]
        for i in 0..16usize {
            let code = (part.codes.extract(comptime!(i / 4)) >> comptime!(i as u32 % 4 * 8)) & 255;
            out[i] = fma(f32::cast_from(level(code, coding)), scale, offset);
        }
    } else if aligned {
        let halves = comptime!(dtype.block_bytes() / 2);
        #[unroll]
        for i in 0..16usize {
            let both =
                words(w, row + column * halves + i * halves / 8 * 8, true).extract(comptime!(i * halves % 8 / 2));
            out[i] = if comptime!(dtype == DType::F32) {
                f32::reinterpret(both)
            } else if comptime!(dtype == DType::F16) {
                from_half((both >> comptime!(i as u32 % 2 * 16)) as u16)
            } else {
                f32::reinterpret(if comptime!(i % 2 == 0) { both << 16 } else { both & 0xffff_0000 })
            };
        }
    } else {
        #[unroll]
        for i in 0..16usize {
            let at = if comptime!(cols % 16 == 0) { column + i } else { (column + i).min(comptime!(cols - 1)) };
            let value = if comptime!(dtype == DType::F32) {
                f32::reinterpret(word(w, row + 2 * at))
            } else if comptime!(dtype == DType::F16) {
                from_half(w[row + at])
            } else {
                f32::reinterpret(u32::cast_from(w[row + at]) << 16)
            };
            out[i] = if comptime!(cols % 16 == 0) { value } else { select(column + i < cols, value, 0.0) };
        }
    }
    out
}
