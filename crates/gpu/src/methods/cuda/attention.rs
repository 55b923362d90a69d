//! Attention on matrix units.

use assay_graph::{Op, RowKind};
use assay_kernels::cache::Heads;
use assay_kernels::cuda::{Factor, GeneratedAttention, Operand, PromptAttention};
use assay_kernels::sight::Sight;

use super::{capability, cores};
use crate::methods::Method;
use crate::methods::attention::Cached;
use crate::place::{Arg, Place};
use crate::shape::Section;
use crate::site::{Call, Site};

pub struct AttentionMma;

/// Pages that one group reads before a row is split.
const SPLIT_PAGES: usize = 16;

/// Two groups share a core only where half of its registers hold a page and the sums.
fn resident(heads: Heads) -> usize {
    if heads.k_padded() + heads.v_padded() <= 128 { 2 } else { 1 }
}

fn generated(site: &Site, heads: Heads) -> GeneratedAttention {
    let (feeds, sinks) = (site.feeds.map(|feed| feed.operand), matches!(site.node().op, Op::SinkAttention { .. }));
    let room = resident(heads) * cores(site);
    let most_splits = (room / heads.kv_heads).clamp(1, 32);
    // Smaller groups take longer, but less so than a second wave of them would.
    let warps = if site.class() * heads.kv_heads > room { 4 } else { 8 };
    let resident = resident(heads) * 8 / warps;
    GeneratedAttention { heads, feeds, sinks, split_pages: SPLIT_PAGES, most_splits, warps, resident }
}

impl Method for AttentionMma {
    fn name(&self) -> &'static str {
        "attention_mma"
    }

    fn op(&self) -> &'static str {
        "attention"
    }

    fn suits(&self, site: &Site) -> bool {
        let (Op::Attention { spec, .. } | Op::SinkAttention { spec, .. }) = &site.node().op else { return false };
        // A larger head's sums do not fit in registers.
        let fits = || generated(site, Cached::heads(site, true)).shared_bytes() <= site.device().shared_bytes as usize;
        capability(site) >= 80 && spec.v_size <= 512 && spec.k_size <= 1024 && fits()
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        let cached = Cached::new(site, true);
        let (heads, feeds, rows) = (cached.heads, site.feeds.map(|feed| feed.operand), site.rows());
        let (sight, table) = Cached::sight(site);
        let outputs = [table, site.out(), site.feeds.map_or(Arg::UNUSED, |feed| feed.values)];
        if site.kind() == RowKind::Prompt {
            let kernel = PromptAttention { heads, feeds, sinks: sight == Sight::Sinks, resident: resident(heads) };
            let args = [&[cached.table, site.table(Section::Spans)][..], &cached.stashed, &outputs].concat();
            return vec![
                cached.stash(site),
                Call::new(kernel, kernel.groups(site.shape.spans), &args, &[site.shape.spans]),
            ];
        }
        let kernel = generated(site, heads);
        let counts = Arg { place: Place::Counts, bytes: rows * heads.heads * 4 };
        let args = [&cached.storing()[..], &[site.scratch("partials", rows * kernel.partials() * 4), counts], &outputs]
            .concat();
        vec![Call::new(kernel, kernel.groups(rows, site.shape.pages), &args, &[])]
    }

    fn tolerance(&self, _: &Site) -> f32 {
        // Its inputs are rounded to f16, and its output perhaps to bf16.
        0.01
    }

    fn feeds(&self, _: &Site, operand: Operand, plain: bool) -> bool {
        operand.factor == Factor::One && !plain
    }

    fn history(&self) -> usize {
        2 * SPLIT_PAGES * assay_graph::PAGE + 75
    }
}
