//! Attention for prompt rows.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::flash::{Pages, Pass, attend, by_query, find_queries};
use super::{with_sink, write};
use crate::cache::{Heads, first_visible};
use crate::cuda::{Operand, ptx};
use crate::emit::{Kernel, expand};
use crate::math::{begin, lane, warp};
use crate::table::{self, ENTRY, PAGE};

const WARPS: usize = 8;

/// A warp takes one head of one span, or of half of one, after `Stash`. The warps of a group read the same pages,
/// through L1.
#[derive(Clone, Copy, Debug)]
pub struct PromptAttention {
    pub heads: Heads,
    /// The next product's operand, which is written in place of plain rows.
    pub feeds: Option<Operand>,
    pub sinks: bool,
    pub resident: usize,
}

impl PromptAttention {
    pub fn groups(self, spans: usize) -> [usize; 3] {
        [self.heads.kv_heads, (spans * self.heads.group() * 2 / self.pass().eights).div_ceil(WARPS), 1]
    }

    /// As much as fits in registers.
    fn pass(self) -> Pass {
        let (heads, v_size) = (self.heads, self.heads.v_padded());
        Pass { heads, eights: if v_size <= 256 { 2 } else { 1 }, stride: 1, held: heads.k_padded() + v_size <= 320 }
    }
}

impl Kernel for PromptAttention {
    fn name(&self) -> &'static str {
        "attention_prompt"
    }

    fn threads(&self) -> usize {
        WARPS * 32
    }

    fn resident(&self) -> usize {
        self.resident
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, prompt, [table, spans, queries, query_units, cache, units, sinks, out, next], [count], *self);
    }
}

#[cube]
fn prompt(
    table: &[u32],
    spans: &[u32],
    queries: &[u16],
    query_units: &[f32],
    cache: &[u16],
    units: &[f32],
    sinks: &[f32],
    out: &mut [f32],
    next: &mut [u16],
    count: usize,
    #[comptime] kernel: PromptAttention,
) {
    begin();
    let spec = comptime!(kernel.heads);
    let group = comptime!(spec.group());
    let pass = comptime!(kernel.pass());
    let eights = comptime!(pass.eights);
    let job = CUBE_POS_Y as usize * WARPS + warp();
    // Later spans see more positions, so they start first.
    let number = job / comptime!(group * 2 / eights);
    let span = (count - 1 - number.min(count - 1)) * ENTRY;
    let skipped = job / group % comptime!(2 / eights) * 8;
    if number < count && skipped < spans[span + 1] as usize {
        let (top, len) =
            (spans[span] as usize + skipped, (spans[span + 1] as usize - skipped).min(comptime!(8 * eights)));
        let kv_head = CUBE_POS_X as usize;
        let head = kv_head * group + job % group;
        let start = table::position(table, top);

        let mut heads = Array::<usize>::new(eights);
        let mut positions = Array::<usize>::new(eights);
        #[unroll]
        for eight in 0..eights {
            let own = (eight * 8 + lane() / 4).min(len - 1);
            heads[eight] = (top + own) * spec.heads + head;
            positions[eight] = start + own;
        }
        let last = start + len - 1;
        let pages = Pages {
            cache: ptx::global(cache),
            units: ptx::global(units),
            pages_at: table::pages_at(table, top),
            kv_head,
            end: last / PAGE + 1,
            last,
        };
        let mixture = attend(
            table,
            &find_queries(queries, query_units, &heads, positions, spec),
            &pages,
            first_visible(start, spec) / PAGE,
            pass,
        );

        let slices = comptime!(spec.v_padded() / 16);
        #[unroll]
        for eight in 0..eights {
            let scale =
                by_query(1.0 / with_sink(sinks, head, mixture.tops[eight], mixture.totals[eight], kernel.sinks));
            #[unroll]
            for odd in 0..2usize {
                let own = eight * 8 + lane() % 4 * 2 + odd;
                if own < len {
                    #[unroll]
                    for j in 0..comptime!(2 * slices) {
                        let sum = mixture.sums[comptime!(eight * slices + j / 2)].extract(comptime!(j % 2 * 2 + odd));
                        write(
                            out,
                            next,
                            top + own,
                            head,
                            j * 8 + lane() / 4,
                            sum * scale.extract(odd),
                            spec,
                            kernel.feeds,
                        );
                    }
                }
            }
        }
    }
}
