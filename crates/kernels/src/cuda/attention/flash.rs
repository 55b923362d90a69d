//! One warp's pass over pages of the cache, for 8 or 16 queries, with fragments loaded straight from the cache.
//!
//! A value's unit is folded into the running maximum, so the shares that meet the values are at most 1, and fit f16.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use crate::cache::{BLOCK_UNITS, Heads, first_visible};
use crate::cuda::ptx::{self, times};
use crate::math::{Floats, MASKED, Quad, filled, inverse, lane};
use crate::table::PAGE;

#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub heads: Heads,
    pub eights: usize,
    /// Pages from one that the warp reads to the next.
    pub stride: usize,
    /// Whether the queries and the next page wait in registers. Large heads load each fragment as they need it.
    pub held: bool,
}

/// A warp's queries, in eights. Lane `(g, t)` holds query `g` of each eight.
#[derive(CubeType)]
pub struct Queries {
    pub starts: Array<u64>,
    pub scales: Array<f32>,
    pub positions: Array<usize>,
}

/// For each eight: the maximum and the total of query `g`, and for each 16 values a fragment of values by queries.
#[derive(CubeType)]
pub struct Mixture {
    pub tops: Array<f32>,
    pub totals: Array<f32>,
    pub sums: Array<Floats>,
}

/// The pages below `end` of one key-value head. Nothing past `last` is written.
#[derive(CubeType)]
pub struct Pages {
    pub cache: u64,
    pub units: u64,
    pub pages_at: usize,
    pub kv_head: usize,
    pub end: usize,
    pub last: usize,
}

/// `heads` counts query heads from the start of the step.
#[cube]
pub fn find_queries(
    queries: &[u16],
    query_units: &[f32],
    heads: &Array<usize>,
    positions: Array<usize>,
    #[comptime] spec: Heads,
) -> Queries {
    let mut starts = Array::<u64>::new(heads.len());
    let mut scales = Array::<f32>::new(heads.len());
    #[unroll]
    for eight in 0..heads.len() {
        starts[eight] = ptx::global(queries) + (heads[eight] * comptime!(spec.k_padded() * 2) + lane() % 4 * 16) as u64;
        scales[eight] = query_units[heads[eight]] * comptime!(f32::from_bits(spec.scale) * std::f32::consts::LOG2_E);
    }
    Queries { starts, scales, positions }
}

/// Fills `to` with the queries' slices of 32 from slice `first`, eight by eight.
#[cube]
fn load_queries(queries: &Queries, #[comptime] first: usize, to: &mut Array<Quad>) {
    let eights = queries.starts.len();
    #[unroll]
    for i in 0..to.len() {
        to[i] = ptx::load_quad(queries.starts[comptime!(i % eights)] + comptime!((first + i / eights) as u64 * 64));
    }
}

#[cube]
pub fn block_number(table: &[u32], pages: &Pages, page: usize, #[comptime] spec: Heads) -> u64 {
    (table[pages.pages_at + page.min(pages.last / PAGE)] as usize * spec.kv_heads + pages.kv_head) as u64
}

/// Fills `to` with the fragments of a block from number `first`. Those of its keys come before those of its values.
#[cube]
fn load_fragments(pages: &Pages, block: u64, #[comptime] first: usize, to: &mut Array<Quad>, #[comptime] spec: Heads) {
    let start = pages.cache + block * comptime!(spec.block_halves() as u64 * 2) + lane() as u64 * 16;
    #[unroll]
    for i in 0..to.len() {
        to[i] = ptx::load_quad(start + comptime!(((spec.halves(first) + i) * 512) as u64));
    }
}

#[cube]
fn load_units(pages: &Pages, block: u64, units: &mut Array<Quad>) {
    let at = pages.units + block * comptime!(BLOCK_UNITS as u64 * 4) + (lane() % 4 * 16) as u64;
    units[0] = ptx::load_quad(at);
    units[1] = ptx::load_quad(at + 64);
}

/// A warp starts a block on its way into L2.
#[cube]
pub fn prefetch(pages: &Pages, block: u64, #[comptime] spec: Heads) {
    let bytes = comptime!(spec.block_halves() * 2);
    for line in range_stepped(lane() * 128, bytes, 4096usize) {
        ptx::prefetch(pages.cache + block * comptime!(bytes as u64) + line as u64);
    }
    ptx::prefetch(pages.units + block * comptime!(BLOCK_UNITS as u64 * 4));
}

/// Fragment `i` of what was loaded. A byte's sign and 7 bits become those of a subnormal f16.
#[cube]
fn fragment(loaded: &Array<Quad>, #[comptime] i: usize, #[comptime] spec: Heads) -> Quad {
    if spec.bytes {
        let mut out = Quad::new(0u32);
        #[unroll]
        for j in 0..2usize {
            let word = loaded[comptime!(i / 2)].extract(comptime!(i % 2 * 2 + j));
            out.insert(comptime!(2 * j), (word & 0x007f_007f) | ((word << 8) & 0x8000_8000u32));
            out.insert(comptime!(2 * j + 1), ((word >> 8) & 0x007f_007f) | (word & 0x8000_8000u32));
        }
        out
    } else {
        loaded[i]
    }
}

/// The position of a lane's score `i` in a page.
#[cube]
fn position_of(page: usize, #[comptime] i: usize) -> usize {
    page * PAGE + lane() % 4 * 2 + comptime!(i / 2 * 8 + i % 2)
}

/// A number of query `g`, in the shape of a fragment of sums.
#[cube]
pub fn by_query(value: f32) -> Floats {
    let even = plane_shuffle(value, UNIT_POS_X % 4 * 8);
    let odd = plane_shuffle(value, UNIT_POS_X % 4 * 8 + 4);
    let mut out = Floats::new(even);
    out.insert(1usize, odd);
    out.insert(3usize, odd);
    out
}

/// Adds the products of some slices of the queries and the keys to the scores of each half of a page.
#[cube]
fn score(queries: &Array<Quad>, keys: &Array<Quad>, scores: &mut Array<Floats>, #[comptime] pass: Pass) {
    let count = queries.len();
    #[unroll]
    for j in 0..comptime!(count / pass.eights) {
        let first = queries[comptime!(j * pass.eights)];
        let second =
            if comptime!(pass.eights == 2) { queries[comptime!(2 * j + 1)] } else { Quad::new(ptx::register(0u32)) };
        #[unroll]
        for turn in 0..4usize {
            let key = fragment(keys, comptime!(2 * j + turn % 2), pass.heads);
            let low = comptime!(turn / 2 * 2);
            let high = comptime!(low + 1);
            let a = ptx::quad(first.extract(low), second.extract(low), first.extract(high), second.extract(high));
            let half = comptime!(turn % 2);
            scores[half] = ptx::mma(a, key.extract(low), key.extract(high), scores[half], false);
        }
    }
}

/// Reads pages `first`, `first + stride` and so on.
#[cube]
pub fn attend(table: &[u32], queries: &Queries, pages: &Pages, first: usize, #[comptime] pass: Pass) -> Mixture {
    let spec = comptime!(pass.heads);
    let eights = comptime!(pass.eights);
    let stride = comptime!(pass.stride);
    let key_fragments = comptime!(spec.k_padded() / 16);
    let slices = comptime!(spec.v_padded() / 16);
    let mut tops = Array::<f32>::new(eights);
    let mut totals = Array::<f32>::new(eights);
    let mut sums = Array::<Floats>::new(comptime!(eights * slices));
    #[unroll]
    for eight in 0..eights {
        // Far above a masked score, which therefore always has a share of 0.
        tops[eight] = comptime!(MASKED / 2.0);
        totals[eight] = 0.0;
        #[unroll]
        for j in 0..slices {
            sums[eight * slices + j] = Floats::new(0.0);
        }
    }
    if first < pages.end {
        // Slices of 32 numbers that are in registers at once.
        let k_held = comptime!(if pass.held { key_fragments / 2 } else { 1 });
        let v_held = comptime!(if pass.held { slices / 2 } else { 1 });
        let mut asked = Array::<Quad>::new(comptime!(eights * k_held));
        let mut keys = Array::<Quad>::new(comptime!(spec.halves(2 * k_held)));
        let mut units = Array::<Quad>::new(2usize);
        let mut values = Array::<Quad>::new(comptime!(spec.halves(2 * v_held)));
        let mut block = block_number(table, pages, first, spec);
        let mut following = block_number(table, pages, first + stride, spec);
        load_units(pages, block, &mut units);
        if pass.held {
            load_queries(queries, 0usize, &mut asked);
            load_fragments(pages, block, 0usize, &mut keys, spec);
            load_fragments(pages, block, key_fragments, &mut values, spec);
        }

        for page in range_stepped(first, pages.end, stride) {
            let mut scores = filled(0f32, 2usize);
            #[unroll]
            for j in 0..comptime!(key_fragments / 2 / k_held) {
                if comptime!(!pass.held) {
                    load_queries(queries, j, &mut asked);
                    load_fragments(pages, block, comptime!(2 * j), &mut keys, spec);
                }
                score(&asked, &keys, &mut scores, pass);
            }
            let key_units = units[0];
            let mut value_units = units[1];
            // Registers are refilled as soon as they are free, which hides the loads behind the arithmetic.
            let next = following;
            let more = page + stride < pages.end;
            if more {
                load_units(pages, next, &mut units);
                if pass.held {
                    load_fragments(pages, next, 0usize, &mut keys, spec);
                } else if comptime!(stride > 1) {
                    prefetch(pages, next, spec);
                }
            }
            following = block_number(table, pages, page + 2 * stride, spec);

            let mut mask = Quad::new(0xffff_ffffu32);
            if (page + 1) * PAGE > pages.last + 1 {
                // Unwritten slots may hold NaN, which even a share of 0 would spread.
                mask = Quad::new(0u32);
                #[unroll]
                for i in 0..4usize {
                    let written = position_of(page, i) <= pages.last;
                    value_units.insert(i, select(written, value_units.extract(i), 0x3f80_0000u32));
                    let bits = select(written, comptime!(0xffffu32 << (i % 2 * 16)), 0u32)
                        | mask.extract(comptime!(i / 2 * 2));
                    mask.insert(comptime!(i / 2 * 2), bits);
                    mask.insert(comptime!(i / 2 * 2 + 1), bits);
                }
                #[unroll]
                for j in 0..comptime!(if spec.bytes || !pass.held { 0 } else { slices }) {
                    values[j] &= mask;
                }
            }

            let mut shares = Array::<u32>::new(comptime!(2 * eights));
            #[unroll]
            for eight in 0..eights {
                let own = queries.positions[eight];
                let mut lifted = Array::<f32>::new(4usize);
                let mut top = tops[eight];
                #[unroll]
                for i in 0..4usize {
                    let position = position_of(page, i);
                    // The exponent of the value's unit, as a float.
                    let lift = f32::reinterpret((value_units.extract(i) >> 23) | 0x4b00_0000) - 8_388_735.0;
                    let dot = scores[comptime!(i / 2)].extract(comptime!(2 * eight + i % 2));
                    let score = fma(times(dot, f32::reinterpret(key_units.extract(i))), queries.scales[eight], lift);
                    lifted[i] = select(position <= own && position >= first_visible(own, spec), score, MASKED);
                    top = top.max(lifted[i]);
                }
                top = top.max(plane_shuffle_xor(top, 1));
                top = top.max(plane_shuffle_xor(top, 2));
                if plane_any(top > tops[eight]) {
                    let fade = ptx::exp2(tops[eight] - top);
                    tops[eight] = top;
                    totals[eight] = times(totals[eight], fade);
                    let fades = by_query(fade);
                    #[unroll]
                    for j in 0..slices {
                        sums[eight * slices + j] *= fades;
                    }
                }
                #[unroll]
                for i in 0..4usize {
                    lifted[i] = ptx::exp2(lifted[i] - top);
                    totals[eight] = fma(lifted[i], inverse(f32::reinterpret(value_units.extract(i))), totals[eight]);
                }
                shares[2 * eight] = ptx::pack(lifted[0], lifted[1], false);
                shares[2 * eight + 1] = ptx::pack(lifted[2], lifted[3], false);
            }
            #[unroll]
            for j in 0..slices {
                if comptime!(!pass.held && j % 2 == 0) {
                    load_fragments(pages, block, comptime!(key_fragments + j), &mut values, spec);
                }
                let mut value = fragment(&values, comptime!(j % (2 * v_held)), spec);
                if comptime!(!pass.held) {
                    value &= mask;
                }
                #[unroll]
                for eight in 0..eights {
                    let at = comptime!(eight * slices + j);
                    sums[at] = ptx::mma(value, shares[2 * eight], shares[2 * eight + 1], sums[at], false);
                }
            }
            block = next;
            if pass.held {
                if more {
                    load_fragments(pages, next, key_fragments, &mut values, spec);
                }
            }
        }
    }
    #[unroll]
    for eight in 0..eights {
        let total = totals[eight] + plane_shuffle_xor(totals[eight], 1);
        totals[eight] = total + plane_shuffle_xor(total, 2);
    }
    Mixture { tops, totals, sums }
}
