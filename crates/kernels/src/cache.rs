//! The cache of an attention node, and the kernel that fills it.
//!
//! Queries, keys and values are kept as f16, each head divided by a power of two of its own (its unit), so no
//! activation is too large or too small. A block holds one page of one key-value head: keys, then values.
//!
//! An 8-bit cache holds a sign and 7 bits of each number instead, and a unit is then one step of those. Queries and
//! keys first pass through the same Hadamard transform, which keeps their products and spreads their outliers.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use crate::emit::{Kernel, expand};
use crate::math::{
    Floats, Halves, await_earlier, from_half, from_halves, inverse, lane, release_next, to_half, unit_of, warp,
    warp_max,
};
use crate::portable::WARPS;
use crate::table::{self, PAGE};

/// Units in a block: one for each key, then one for each value.
pub const BLOCK_UNITS: usize = 2 * PAGE;

/// The shape of an attention node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub heads: usize,
    pub kv_heads: usize,
    pub k_size: usize,
    pub v_size: usize,
    /// The bits of the f32 that multiplies scores.
    pub scale: u32,
    /// Positions that a row sees, or 0 for all.
    pub window: usize,
    /// Rotated pairs in a head.
    pub pairs: usize,
    /// Whether a pair's two values are neighbours, and not `pairs` apart.
    pub adjacent: bool,
    /// Whether blocks are in the order of CUDA's matrix fragments, and not row by row.
    pub fragments: bool,
    /// Whether a cached number takes 8 bits, and not 16.
    pub bytes: bool,
}

impl Heads {
    pub fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    /// A query or key with its padding of zeros.
    pub fn k_padded(self) -> usize {
        self.k_size.next_multiple_of(32)
    }

    pub fn v_padded(self) -> usize {
        self.v_size.next_multiple_of(32)
    }

    /// The start of a query or key that may not be zero.
    pub fn k_filled(self) -> usize {
        if self.bytes { self.k_padded() } else { self.k_size }
    }

    /// The 16-bit words that hold `numbers` of the cache.
    pub fn halves(self, numbers: usize) -> usize {
        if self.bytes { numbers / 2 } else { numbers }
    }

    pub fn block_halves(self) -> usize {
        self.halves(PAGE * (self.k_padded() + self.v_padded()))
    }

    /// Query, key and value heads in a row.
    pub fn all(self) -> usize {
        self.heads + 2 * self.kv_heads
    }

    pub(crate) fn qkv_width(self) -> usize {
        (self.heads + self.kv_heads) * self.k_size + self.kv_heads * self.v_size
    }
}

/// The earliest position that a row at `position` sees.
#[cube]
pub fn first_visible(position: usize, #[comptime] spec: Heads) -> usize {
    if comptime!(spec.window == 0) { 0usize.runtime() } else { (position + 1).max(spec.window) - spec.window }
}

#[cube]
pub fn block_of(table: &[u32], row: usize, position: usize, kv_head: usize, #[comptime] spec: Heads) -> usize {
    table::page(table, row, position) * spec.kv_heads + kv_head
}

/// Where a block keeps value `i` of the key in slot `slot`.
#[cube]
pub fn key_at(slot: usize, i: usize, #[comptime] spec: Heads) -> usize {
    if spec.fragments { (i / 32 * PAGE + slot) * 32 + i % 32 } else { slot * comptime!(spec.k_padded()) + i }
}

#[cube]
pub fn value_at(slot: usize, i: usize, #[comptime] spec: Heads) -> usize {
    let at = if spec.fragments {
        ((i / 16 * 32 + i % 8 * 4 + slot % 8 / 2) * 4 + slot / 8 * 2 + i % 16 / 8) * 2 + slot % 2
    } else {
        slot * comptime!(spec.v_padded()) + i
    };
    at + comptime!(PAGE * spec.k_padded())
}

/// Where a block keeps the unit of a key. That of its value is `PAGE` further on.
#[cube]
pub fn unit_at(slot: usize, #[comptime] spec: Heads) -> usize {
    if spec.fragments { slot % 8 / 2 * 4 + slot / 8 * 2 + slot % 2 } else { slot }
}

/// The 16-bit word of a block that holds number `at`. Of four numbers in 8 bits, the first and third share a word.
/// Two fragments then fit in the load of one.
#[cube]
pub fn half_at(at: usize, #[comptime] spec: Heads) -> usize {
    if comptime!(!spec.bytes) {
        at
    } else if spec.fragments {
        at / 512 * 256 + at % 256 / 8 * 8 + at / 256 % 2 * 4 + at % 8 / 4 * 2 + at % 2
    } else {
        at / 4 * 2 + at % 2
    }
}

#[cube]
fn from_byte(bits: u32) -> f32 {
    f32::reinterpret(u32::reinterpret(f32::cast_from(bits & 127)) | ((bits & 128) << 24))
}

/// Number `i` of the key or value that starts at word `start`, in a cache of rows.
#[cube]
pub fn read_one(cache: &[u16], start: usize, i: usize, #[comptime] spec: Heads) -> f32 {
    let bits = cache[start + half_at(i, spec)];
    if spec.bytes { from_byte(bits as u32 >> (i / 2 % 2 * 8) as u32) } else { from_half(bits) }
}

/// The `i`th four numbers of the head that starts at vector `start`.
#[cube]
pub fn read_four(cache: &[Halves], start: usize, i: usize, #[comptime] bytes: bool) -> Floats {
    if bytes {
        let eight = cache[start + i / 2];
        let mut four = Floats::empty();
        #[unroll]
        for j in 0..2usize {
            let pair = select(i % 2 == 0, eight.extract(j) as u32, eight.extract(comptime!(j + 2)) as u32);
            four.insert(j, from_byte(pair));
            four.insert(comptime!(j + 2), from_byte(pair >> 8));
        }
        four
    } else {
        from_halves(cache[start + i])
    }
}

/// A warp reads one head, rotating its first `pairs` pairs. Returns values `lane`, `lane + 32` and so on.
#[cube]
fn read_head(
    qkv: &[f32],
    turns: &[f32],
    start: usize,
    position: usize,
    #[comptime] size: usize,
    #[comptime] pairs: usize,
    #[comptime] adjacent: bool,
) -> Array<f32> {
    let count = comptime!(size.div_ceil(32));
    let mut values = Array::<f32>::new(count);
    #[unroll]
    for j in 0..count {
        // Indexes are clamped, not branched on, so that all loads are in flight together.
        let i = lane() + j * 32;
        let mut value = qkv[start + i.min(comptime!(size - 1))];
        if comptime!(j * 32 < 2 * pairs) {
            let own = i.min(comptime!(2 * pairs - 1));
            let pair = if adjacent { own / 2 } else { own % pairs };
            let second = if adjacent { own % 2 == 1 } else { own >= pairs };
            let apart = comptime!(if adjacent { 1 } else { pairs });
            let other = qkv[start + select(second, own - apart, own + apart)];
            let turn = (position * pairs + pair) * 2;
            let turned = fma(value, turns[turn], select(second, other, -other) * turns[turn + 1]);
            value = select(i == own, turned, value);
        }
        values[j] = select(i < size, value, 0.0);
    }
    values
}

#[cube]
fn size_of_head(values: &Array<f32>) -> f32 {
    let mut size = 0f32;
    #[unroll]
    for j in 0..values.len() {
        size = size.max(values[j].abs());
    }
    warp_max(size)
}

/// The Hadamard transform of each 32 values of a head.
#[cube]
fn spread(values: &mut Array<f32>) {
    #[unroll]
    for j in 0..values.len() {
        let mut value = values[j];
        #[unroll]
        for bit in 0..5u32 {
            let other = plane_shuffle_xor(value, comptime!(1u32 << bit));
            value = other + select((UNIT_POS_X >> bit) & 1 == 0, value, -value);
        }
        values[j] = value * comptime!(32f32.sqrt().recip());
    }
}

/// A warp stores a key or a value in the block at word `start`, in 8 bits. Returns its unit.
#[cube]
fn store_bytes(
    cache: &mut [u16],
    start: usize,
    slot: usize,
    values: &Array<f32>,
    #[comptime] is_key: bool,
    #[comptime] spec: Heads,
) -> f32 {
    // CUDA's kernels need the unit of a value to be a power of two, and keep neighbouring positions side by side.
    let across = comptime!(spec.fragments && !is_key);
    let apart = comptime!(if across { 8u32 } else { 2u32 });
    let size = size_of_head(values);
    let step = if across { unit_of(size * comptime!(128f32 / 127.0)) / 64.0 } else { size.max(1e-26) / 127.0 };
    #[unroll]
    for j in 0..values.len() {
        let code = u32::cast_from((values[j].abs() / step + 0.5).min(127.0)) | select(values[j] < 0.0, 128u32, 0u32);
        let pair = code | (plane_shuffle_xor(code, apart) << 8);
        let at = if is_key { key_at(slot, lane() + j * 32, spec) } else { value_at(slot, lane() + j * 32, spec) };
        if UNIT_POS_X & apart == 0 {
            cache[start + half_at(at, spec)] = pair as u16;
        }
    }
    // Matrix units read a code as a subnormal f16, which is 2^24 times smaller.
    step * comptime!(if spec.fragments { 16_777_216f32 } else { 1f32 })
}

/// A warp stores one head of one row: a query in `queries`, a key or a value in `page` of the cache.
#[cube]
pub fn stash_head(
    qkv: &[f32],
    turns: &[f32],
    queries: &mut [u16],
    query_units: &mut [f32],
    cache: &mut [u16],
    units: &mut [f32],
    row: usize,
    position: usize,
    page: usize,
    head: usize,
    #[comptime] spec: Heads,
) {
    let slot = position % PAGE;
    let start = row * comptime!(spec.qkv_width());
    let keyed = comptime!(spec.heads + spec.kv_heads);
    let k_padded = comptime!(spec.k_padded());
    let block = page * spec.kv_heads + (head.max(spec.heads) - spec.heads) % spec.kv_heads;
    let at = block * comptime!(spec.block_halves());
    if head < keyed {
        let mut values =
            read_head(qkv, turns, start + head * spec.k_size, position, spec.k_size, spec.pairs, spec.adjacent);
        if spec.bytes {
            spread(&mut values);
        }
        let mut unit = unit_of(size_of_head(&values));
        #[unroll]
        for j in 0..values.len() {
            let bits = to_half(values[j] * inverse(unit));
            if head < spec.heads {
                queries[(row * spec.heads + head) * k_padded + lane() + j * 32] = bits;
            } else if comptime!(!spec.bytes) {
                cache[at + key_at(slot, lane() + j * 32, spec)] = bits;
            }
        }
        if spec.bytes {
            if head >= spec.heads {
                unit = store_bytes(cache, at, slot, &values, true, spec);
            }
        }
        if lane() == 0 {
            if head < spec.heads {
                query_units[row * spec.heads + head] = unit;
            } else {
                units[block * BLOCK_UNITS + unit_at(slot, spec)] = unit;
            }
        }
    } else {
        let first = start + comptime!(keyed * spec.k_size) + (head - keyed) * spec.v_size;
        let values = read_head(qkv, turns, first, position, spec.v_size, 0usize, false);
        let unit = if spec.bytes {
            store_bytes(cache, at, slot, &values, false, spec)
        } else {
            let unit = unit_of(size_of_head(&values));
            #[unroll]
            for j in 0..values.len() {
                cache[at + value_at(slot, lane() + j * 32, spec)] = to_half(values[j] * inverse(unit));
            }
            unit
        };
        if lane() == 0 {
            units[block * BLOCK_UNITS + PAGE + unit_at(slot, spec)] = unit;
        }
    }
}

/// Rotates and stores every head of a step. `turns` holds a cosine and a sine for each position and pair.
#[derive(Clone, Copy, Debug)]
pub struct Stash(pub Heads);

impl Stash {
    pub fn groups(self, rows: usize) -> [usize; 3] {
        [self.0.all().div_ceil(WARPS), rows, 1]
    }
}

impl Kernel for Stash {
    fn name(&self) -> &'static str {
        "attention_stash"
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, stash, [table, qkv, turns, queries, query_units, cache, units], [], self.0);
    }
}

#[cube]
fn stash(
    table: &[u32],
    qkv: &[f32],
    turns: &[f32],
    queries: &mut [u16],
    query_units: &mut [f32],
    cache: &mut [u16],
    units: &mut [f32],
    #[comptime] spec: Heads,
) {
    release_next();
    let (row, head) = (CUBE_POS_Y as usize, CUBE_POS_X as usize * WARPS + warp());
    let position = table::position(table, row);
    let page = table::page(table, row, position);
    await_earlier();
    if head < comptime!(spec.all()) {
        stash_head(qkv, turns, queries, query_units, cache, units, row, position, page, head, spec);
    }
}
