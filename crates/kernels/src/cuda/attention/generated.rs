//! Attention for generated rows.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::flash::{Pages, Pass, attend, block_number, find_queries, prefetch};
use super::{with_sink, write};
use crate::cache::{Heads, first_visible, stash_head};
use crate::cuda::Operand;
use crate::cuda::ptx::{self, times};
use crate::emit::{Kernel, expand};
use crate::math::{Floats, MASKED, await_earlier, lane, release_next, thread, warp, warp_max, warp_sum};
use crate::table::{self, PAGE};

/// Parts in which a row takes the pages of a split, in rotation.
const WAYS: usize = 8;

/// A group takes up to eight heads of one row, over one split of its positions, and stores its own part of the step
/// in the cache first. The splits depend on the row's position alone. The last group to finish adds them, in order.
#[derive(Clone, Copy, Debug)]
pub struct GeneratedAttention {
    pub heads: Heads,
    pub feeds: Option<Operand>,
    pub sinks: bool,
    /// A row has a split for each so many pages, up to `most_splits`, which is 32 at most.
    pub split_pages: usize,
    pub most_splits: usize,
    /// 8, or 4 so that more groups fit on a core. This changes no bit.
    pub warps: usize,
    pub resident: usize,
}

impl GeneratedAttention {
    /// For rows that see at most `pages` pages.
    pub fn groups(self, rows: usize, pages: usize) -> [usize; 3] {
        [self.heads.kv_heads * self.bundles(), rows, pages.div_ceil(self.split_pages).min(self.most_splits)]
    }

    /// Floats that the splits of one row exchange.
    pub fn partials(self) -> usize {
        self.heads.heads * self.most_splits * self.part()
    }

    pub fn shared_bytes(self) -> usize {
        (WAYS * self.bundle() * self.part() + 1) * size_of::<f32>()
    }

    fn bundles(self) -> usize {
        self.heads.group().div_ceil(8)
    }

    fn bundle(self) -> usize {
        self.heads.group().min(8)
    }

    /// A head's sums, then its maximum and its total, padded so that neighbours start in different banks.
    fn part(self) -> usize {
        self.heads.v_padded() + 4
    }
}

impl Kernel for GeneratedAttention {
    fn name(&self) -> &'static str {
        "attention_generated"
    }

    fn threads(&self) -> usize {
        self.warps * 32
    }

    fn resident(&self) -> usize {
        self.resident
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(
            builder,
            generated,
            [table, qkv, turns, queries, query_units, cache, units, partials, counts, sinks, out, next],
            [],
            *self
        );
    }
}

/// Adds `count` parts, `stride` apart. Returns the sum for value `i`, the maximum and the total.
#[cube]
fn merge(
    parts: &[f32],
    start: usize,
    count: usize,
    i: usize,
    #[comptime] stride: usize,
    #[comptime] most: usize,
    #[comptime] size: usize,
) -> Floats {
    let own = start + lane().min(count - 1) * stride + size;
    let mut sums = Array::<f32>::new(most);
    #[unroll]
    for part in 0..most {
        sums[part] = parts[start + (count - 1).min(part) * stride + i];
    }
    let (part_top, part_total) = (select(lane() < count, parts[own], MASKED), parts[own + 1]);
    let top = warp_max(part_top);
    let weight = ptx::exp2(part_top - top);
    let mut sum = 0f32;
    #[unroll]
    for part in 0..most {
        sum = fma(plane_shuffle(weight, comptime!(part as u32)), sums[part], sum);
    }
    let mut out = Floats::new(sum);
    out.insert(1usize, top);
    out.insert(2usize, warp_sum::<f32>(times(weight, part_total)));
    out
}

/// Writes value `i` of a head, from what `merge` gave for all of its positions.
#[cube]
fn write_mean(
    out: &mut [f32],
    next: &mut [u16],
    sinks: &[f32],
    head: usize,
    i: usize,
    merged: Floats,
    #[comptime] kernel: GeneratedAttention,
) {
    let total = with_sink(sinks, head, merged.extract(1usize), merged.extract(2usize), kernel.sinks);
    write(out, next, CUBE_POS_Y as usize, head, i, merged.extract(0usize) / total, kernel.heads, kernel.feeds);
}

#[cube]
fn generated(
    table: &[u32],
    qkv: &[f32],
    turns: &[f32],
    queries: &mut [u16],
    query_units: &mut [f32],
    cache: &mut [u16],
    units: &mut [f32],
    partials: &mut [f32],
    counts: &mut [u32],
    sinks: &[f32],
    out: &mut [f32],
    next: &mut [u16],
    #[comptime] kernel: GeneratedAttention,
) {
    release_next();
    let spec = comptime!(kernel.heads);
    let (row, split) = (CUBE_POS_Y as usize, CUBE_POS_Z as usize);
    let kv_head = CUBE_POS_X as usize / comptime!(kernel.bundles());
    let skipped = CUBE_POS_X as usize % comptime!(kernel.bundles()) * 8;
    let first_head = kv_head * comptime!(spec.group()) + skipped;
    let bundle = (comptime!(spec.group()) - skipped).min(8usize);

    let last = table::position(table, row);
    let run_start = table::run_start(table, row);
    let first_page = first_visible(last, spec) / PAGE;
    let seen = last / PAGE + 1 - first_page;
    let splits = ((seen + kernel.split_pages - 1) / kernel.split_pages).min(kernel.most_splits);
    let first = first_page + seen * split / splits;
    let end = first_page + seen * (split + 1) / splits;
    let pages = Pages {
        cache: ptx::global(&*cache),
        units: ptx::global(&*units),
        pages_at: table::pages_at(table, row),
        kv_head,
        end,
        last,
    };
    if split < splits {
        for page in range_stepped(first + warp(), end.min(first + kernel.split_pages), kernel.warps) {
            prefetch(&pages, block_number(table, &pages, page, spec), spec);
        }
        if thread() * 8 < comptime!(2 * spec.pairs) {
            ptx::prefetch(ptx::global(turns) + (last * comptime!(spec.pairs * 8) + thread() * 32) as u64);
        }
    }
    await_earlier();
    if split >= splits {
        terminate!();
    }

    // Groups that need the same head each store it, with the same bits, so that none waits for another.
    for job in range_stepped(warp(), bundle + 2 * (row - run_start + 1), kernel.warps) {
        let earlier = (job.max(bundle) - bundle) / 2;
        let page = (last - earlier) / PAGE;
        if job < bundle || (page >= first && page < pages.end) {
            let cached = spec.heads + (job - bundle) % 2 * spec.kv_heads + kv_head;
            let head = select(job < bundle, first_head + job, cached);
            let number = table[pages.pages_at + page] as usize;
            stash_head(
                qkv,
                turns,
                queries,
                query_units,
                cache,
                units,
                row - earlier,
                last - earlier,
                number,
                head,
                spec,
            );
        }
    }
    sync_cube();

    let mut heads = Array::<usize>::new(1usize);
    let mut positions = Array::<usize>::new(1usize);
    heads[0] = row * spec.heads + first_head + (lane() / 4).min(bundle - 1);
    positions[0] = last;
    let asking = find_queries(&*queries, &*query_units, &heads, positions, spec);
    let pass = comptime!(Pass { heads: spec, eights: 1, stride: WAYS, held: spec.k_padded() + spec.v_padded() <= 512 });

    let size = comptime!(spec.v_padded());
    let part = comptime!(kernel.part());
    let stride = comptime!(kernel.bundle() * part);
    let mut parts = Shared::<[f32]>::new_slice(comptime!(kernel.shared_bytes() / 4));
    for turn in 0..comptime!(WAYS / kernel.warps) {
        let way = turn * kernel.warps + warp();
        let mixture = attend(table, &asking, &pages, first + way, pass);
        #[unroll]
        for odd in 0..2usize {
            let own = lane() % 4 * 2 + odd;
            if own < bundle {
                #[unroll]
                for j in 0..comptime!(size / 8) {
                    let sum = mixture.sums[comptime!(j / 2)].extract(comptime!(j % 2 * 2 + odd));
                    parts[way * stride + own * part + j * 8 + lane() / 4] = sum;
                }
            }
        }
        if lane() % 4 == 0 && lane() / 4 < bundle {
            parts[way * stride + lane() / 4 * part + size] = mixture.tops[0];
            parts[way * stride + lane() / 4 * part + size + 1] = mixture.totals[0];
        }
    }
    sync_cube();

    let first_part = (row * spec.heads + first_head) * comptime!(kernel.most_splits * part);
    for at in range_stepped(thread(), bundle * size, comptime!(kernel.warps * 32)) {
        let (own, i) = (at / size, at % size);
        let merged = merge(&parts, own * part, WAYS, i, stride, WAYS, size);
        if splits == 1 {
            write_mean(out, next, sinks, first_head + own, i, merged, kernel);
        } else {
            let start = first_part + (own * kernel.most_splits + split) * part;
            partials[start + i] = merged.extract(0usize);
            if i == 0 {
                partials[start + size] = merged.extract(1usize);
                partials[start + size + 1] = merged.extract(2usize);
            }
        }
    }
    if splits > 1 {
        sync_storage();
        if thread() == 0 {
            let count = ptx::global(&*counts) + (row * spec.heads + first_head) as u64 * 4;
            parts[WAYS * stride] = select(ptx::arrive_last::<u64>(count, splits as u32, "global"), 1.0, 0.0);
        }
        sync_storage();
        if parts[WAYS * stride] > 0.0 {
            for at in range_stepped(thread(), bundle * size, comptime!(kernel.warps * 32)) {
                let (own, i) = (at / size, at % size);
                let start = first_part + own * comptime!(kernel.most_splits * part);
                let merged = merge(&*partials, start, splits, i, part, kernel.most_splits, size);
                write_mean(out, next, sinks, first_head + own, i, merged, kernel);
            }
        }
    }
}
