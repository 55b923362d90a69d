//! Weights as CUDA's products read them, and their way from shared memory into matrix fragments.
//!
//! A record is 16 rows by one or two chunks of columns. Lane `(g, t)` owns rows `g` and `g + 8`, columns `32 * t` to
//! `32 * t + 32` of each chunk. A record holds each chunk's codes, then each lane's scales, then each row's factors.
//!
//! A byte, read as bf16, is its own value times 2^-133. So a mask and one fused multiply-add unpack two weights, if
//! the scale carries a large power of two. Weights come out `2^-SHRINK` times their size, so that no scale overflows.
//!
//! The types that `coded` reads keep their blocks, row after row, and are widened from those.

use assay_formats::DType;
use cubecl::prelude::*;
use cubecl_core as cubecl;
use half::bf16;

use super::operand::CHUNK;
use super::ptx::{
    both, fma_pair, mul_pair, pack, permute, quad, shared_address, shared_pair, shared_quad, shared_word,
};
use crate::math::{Quad, lane};
use crate::unpack::{Coding, coding, row_at, widen};

pub const SHRINK: i32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing(pub DType);

impl Packing {
    pub fn is_verbatim(self) -> bool {
        crate::coded::reads(self.0)
    }

    /// Whether weights are codes times scales, and come out shrunk.
    pub(super) fn is_scaled(self) -> bool {
        coding(self.0).is_some()
    }

    pub(super) fn coding(self) -> Coding {
        coding(self.0).unwrap_or(Coding {
            bits: 16,
            zero: 0,
            group: 32,
            has_min: false,
            scale_bits: 0,
            scale_zero: 0,
            levels: None,
        })
    }

    /// Whether it meets bf16 operands. F16 and F32 weights meet f16 ones, which keeps their precision.
    pub fn bfloat(self) -> bool {
        !matches!(self.0, DType::F16 | DType::F32)
    }

    pub fn chunks(self) -> usize {
        if self.coding().scale_bits > 0 || self.is_verbatim() { 2 } else { 1 }
    }

    pub fn records(self, cols: usize) -> usize {
        cols.div_ceil(self.chunks() * CHUNK)
    }

    /// A code's low bits lie in one plane of words, and any others in a second.
    pub(super) fn low_bits(self) -> usize {
        1 << self.coding().bits.ilog2()
    }

    /// Words of codes that a lane has in a chunk.
    pub(super) fn code_words(self) -> usize {
        2 * self.coding().bits
    }

    /// Scales of a row in a lane's part of a chunk.
    pub(super) fn groups(self) -> usize {
        32 / self.coding().group
    }

    /// A scale, and perhaps a minimum.
    pub(super) fn kinds(self) -> usize {
        usize::from(self.is_scaled()) + usize::from(self.coding().has_min)
    }

    /// Words of scales that a lane has. The low half of each is for row `g`, and the high half for row `g + 8`.
    pub(super) fn scale_words(self) -> usize {
        match self.coding().scale_bits {
            0 => self.kinds(),
            bits => 2 * self.groups() * self.kinds() * bits / 16,
        }
    }

    /// The word and the shift of a scale (kind 0) or a minimum (kind 1) among a lane's scales.
    pub(super) fn scale_place(self, chunk: usize, group: usize, kind: usize) -> (usize, u32) {
        let bit = ((chunk * self.groups() + group) * self.kinds() + kind) * self.coding().scale_bits;
        (bit / 16, bit as u32 % 16)
    }

    /// The word and the shift of four codes, a byte each, in the plane of `bits` bits.
    pub(super) fn code_place(four: usize, bits: usize) -> (usize, u32) {
        (four * bits / 8, (four * bits % 8) as u32)
    }

    pub(super) fn scales_at(self) -> usize {
        self.chunks() * self.code_words() * 128
    }

    pub(super) fn factors_at(self) -> usize {
        self.scales_at() + self.scale_words() * 128
    }

    pub fn bytes(self) -> usize {
        if self.is_verbatim() {
            return 16 * self.0.bytes_for(2 * CHUNK);
        }
        self.factors_at() + if self.chunks() == 2 { self.kinds() * 32 } else { 0 }
    }
}

/// Rows of one type in a packed matrix: tiles of 16, each a run of records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub packing: Packing,
    /// Columns of the output.
    pub outputs: usize,
    pub first_output: usize,
    pub tiles: usize,
    pub first_byte: usize,
}

/// The packed weights of one product. A gate's tile is eight rows of each weight, in the order of an operand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub cols: usize,
    pub parts: Vec<Part>,
}

impl Matrix {
    /// A part for each type and row count.
    pub fn new(weights: &[(DType, usize)], cols: usize, gate: bool) -> Self {
        let mut matrix = Self { cols, parts: Vec::new() };
        for &(dtype, outputs) in if gate { &weights[..1] } else { weights } {
            let tiles = if gate { outputs.next_multiple_of(CHUNK) / 8 } else { outputs.div_ceil(16) };
            let (first_output, first_byte) = (matrix.outputs(), matrix.bytes());
            matrix.parts.push(Part { packing: Packing(dtype), outputs, first_output, tiles, first_byte });
        }
        matrix
    }

    /// The same bytes as fewer parts, which make a shorter kernel.
    pub fn merged(mut self) -> Self {
        self.parts.dedup_by(|next, part| {
            let joins = next.packing == part.packing && part.outputs % 16 == 0;
            if joins {
                (part.outputs, part.tiles) = (part.outputs + next.outputs, part.tiles + next.tiles);
            }
            joins
        });
        self
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.outputs).sum()
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.tiles * part.packing.records(self.cols) * part.packing.bytes()).sum()
    }

    /// Groups of `tiles` tiles that cover the first `parts` parts. No group spans two parts.
    pub fn groups(&self, parts: usize, tiles: usize) -> usize {
        self.parts[..parts].iter().map(|part| part.tiles.div_ceil(tiles)).sum()
    }

    pub fn largest_record(&self) -> usize {
        self.parts.iter().map(|part| part.packing.bytes()).max().unwrap_or(0)
    }
}

fn twice(value: f32) -> u32 {
    u32::from(bf16::from_f32(value).to_bits()) * 0x1_0001
}

/// Where a lane's code word `word` lies in a chunk, in bytes. Words go by fours, and then a pair.
#[cube]
pub fn code_at(#[comptime] word: usize, #[comptime] packing: Packing) -> u32 {
    let together = comptime!(if word / 4 * 4 + 4 <= packing.code_words() { 4usize } else { 2 });
    (lane() * comptime!(together * 4) + comptime!(word / 4 * 512 + word % 4 * 4)) as u32
}

/// Puts the weights of one half of a chunk among `words`, for a type that is not scaled.
#[cube]
pub fn load_half(
    memory: &[u16],
    record: u32,
    words: &mut Array<u32>,
    #[comptime] chunk: usize,
    #[comptime] half: usize,
    #[comptime] packing: Packing,
) {
    if comptime!(packing.is_verbatim()) {
        let start = (record - shared_address(memory)) as usize / 2;
        let column = lane() % 4 * 32 + comptime!(chunk * CHUNK + 16 * half);
        #[unroll]
        for row in 0..2usize {
            let at = row_at(start, lane() / 4 + 8 * row, comptime!(packing.0), comptime!(2 * CHUNK));
            let values = widen(memory, at, column, comptime!(packing.0), comptime!(2 * CHUNK));
            #[unroll]
            for pair in 0..8usize {
                words[comptime!((8 * half + pair) * 2 + row)] = pack(values[2 * pair], values[2 * pair + 1], true);
            }
        }
    } else {
        #[unroll]
        for i in comptime!(4 * half)..comptime!(4 * half + 4) {
            let four = shared_quad(record + code_at(comptime!(4 * i), packing));
            #[unroll]
            for j in 0..4usize {
                words[4 * i + j] = four.extract(j);
            }
        }
    }
}

/// A lane's words for one chunk of the record at `record`, which lies in `memory`.
#[cube]
pub fn load_chunk(memory: &[u16], record: u32, #[comptime] chunk: usize, #[comptime] packing: Packing) -> Array<u32> {
    if comptime!(packing.is_scaled()) {
        load_scaled(record, chunk, packing)
    } else {
        let mut words = Array::<u32>::new(comptime!(packing.code_words()));
        load_half(memory, record, &mut words, chunk, 0usize, packing);
        load_half(memory, record, &mut words, chunk, 1usize, packing);
        words
    }
}

/// The codes, and then a scale and an offset for each group.
#[cube]
fn load_scaled(record: u32, #[comptime] chunk: usize, #[comptime] packing: Packing) -> Array<u32> {
    let count = comptime!(packing.code_words());
    let coding = comptime!(packing.coding());
    let mut words = Array::<u32>::new(comptime!(count + 2 * packing.groups()));
    #[unroll]
    for i in 0..comptime!(count.div_ceil(4)) {
        let at = record + comptime!((chunk * count * 128) as u32) + code_at(comptime!(4 * i), packing);
        if comptime!(4 * i + 4 <= count) {
            let four = shared_quad(at);
            #[unroll]
            for j in 0..4usize {
                words[4 * i + j] = four.extract(j);
            }
        } else {
            let two = shared_pair(at);
            words[4 * i] = two.extract(0usize);
            words[4 * i + 1] = two.extract(1usize);
        }
    }
    let scales = record + comptime!(packing.scales_at() as u32) + lane() as u32 * 4;
    let factors = record + comptime!(packing.factors_at() as u32) + lane() as u32 / 4 * 4;
    #[unroll]
    for kind in 0..comptime!(packing.kinds()) {
        if comptime!(coding.scale_bits == 0) {
            words[count + kind] = shared_word(scales + comptime!(kind as u32 * 128));
        } else {
            let factor = shared_word(factors + comptime!(kind as u32 * 32));
            // All of a chunk's scales lie in one word.
            let fields = shared_word(scales + comptime!(packing.scale_place(chunk, 0, 0).0 as u32 * 128));
            #[unroll]
            for group in 0..comptime!(packing.groups()) {
                let shift = comptime!(packing.scale_place(chunk, group, kind).1);
                let field = (fields >> shift) & comptime!(((1u32 << coding.scale_bits) - 1) * 0x1_0001);
                let zero = comptime!(twice(coding.scale_zero as f32 / -64.0));
                words[count + 2 * group + kind] =
                    mul_pair(fma_pair(field, comptime!(twice(2f32.powi(127))), zero), factor);
            }
        }
    }
    if comptime!(packing.kinds() == 1) {
        #[unroll]
        for group in 0..comptime!(packing.groups()) {
            words[count + 2 * group + 1] =
                mul_pair(words[count + 2 * group], comptime!((0x8000 | coding.zero) * 0x1_0001));
        }
    }
    words
}

/// The levels of the four lowest codes of a word. The compiler shares this between the pairs that need it.
#[cube]
fn look_up(codes: u32, #[comptime] levels: [u32; 4]) -> u32 {
    let low = permute(comptime!(levels[0]), comptime!(levels[1]), codes & 0x7777);
    let high = permute(comptime!(levels[2]), comptime!(levels[3]), codes & 0x7777);
    permute(low, high, ((codes >> 1) & 0x4444) | 0x3210)
}

/// Pair `pair` of row `g + 8 * row`.
#[cube]
fn weights(words: &Array<u32>, #[comptime] row: usize, #[comptime] pair: usize, #[comptime] packing: Packing) -> u32 {
    let bits = comptime!(packing.coding().bits);
    let low = comptime!(packing.low_bits());
    if comptime!(bits == 16) {
        words[comptime!(pair * 2 + row)]
    } else {
        let group = comptime!(packing.code_words() + 2 * (2 * pair / packing.coding().group));
        let offset = both(words[group + 1], row);
        let place = comptime!(Packing::code_place(pair / 2, low));
        let word = words[comptime!(row * bits + place.0)];
        let odd = comptime!(pair as u32 % 2 * 8);
        let mask = comptime!(((1u32 << low) - 1) * 0x0101_0101);
        if comptime!(packing.coding().levels.is_some()) {
            let levels = comptime!(packing.coding().levels.unwrap_or_default());
            let byte = comptime!(place.1 / 4 + odd / 4);
            let two = permute(look_up(word, levels), look_up(word >> 16, levels), comptime!(byte * 0x101 + 0x400));
            fma_pair(two & 0x00ff_00ff, both(words[group], row), offset)
        } else if comptime!(bits == low) {
            // A code that stays where it is needs no shift, only a smaller scale.
            let lowered = comptime!(twice(0.5f32.powi(place.1 as i32)));
            let scale = if comptime!(place.1 == 0) { words[group] } else { mul_pair(words[group], lowered) };
            fma_pair((word >> odd) & comptime!((mask << place.1) & 0x00ff_00ff), both(scale, row), offset)
        } else {
            let high = comptime!(Packing::code_place(pair / 2, bits - low));
            let rest = words[comptime!(row * bits + low + high.0)];
            let raised = (rest >> comptime!(high.1.saturating_sub(low as u32)))
                << comptime!((low as u32).saturating_sub(high.1));
            let four = ((word >> comptime!(place.1)) & mask) | (raised & comptime!(!mask));
            fma_pair((four >> odd) & comptime!(((1u32 << bits) - 1) * 0x1_0001), both(words[group], row), offset)
        }
    }
}

/// The A fragment for step `step` of the eight in a chunk.
#[cube]
pub fn fragment(words: &Array<u32>, #[comptime] step: usize, #[comptime] packing: Packing) -> Quad {
    let pair = comptime!(2 * step);
    let next = comptime!(2 * step + 1);
    quad(
        weights(words, 0usize, pair, packing),
        weights(words, 1usize, pair, packing),
        weights(words, 0usize, next, packing),
        weights(words, 1usize, next, packing),
    )
}
