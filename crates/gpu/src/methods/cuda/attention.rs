//! Attention on matrix units.

use assay_graph::{Op, RowKind};
use assay_kernels::cuda::{Factor, GeneratedAttention, Operand, PromptAttention};

use super::{capability, cores};
use crate::methods::Method;
use crate::methods::attention::Cached;
use crate::place::{Arg, Place};
use crate::shape::Section;
use crate::site::{Call, Site};

pub struct AttentionMma;

/// Pages that one group reads before a row is split.
const SPLIT_PAGES: usize = 16;

impl Method for AttentionMma {
    fn name(&self) -> &'static str {
        "attention_mma"
    }

    fn op(&self) -> &'static str {
        "attention"
    }

    fn suits(&self, site: &Site) -> bool {
        // Larger heads do not fit in registers.
        capability(site) >= 80
            && matches!(&site.node().op, Op::Attention { spec, .. } if spec.k_size + spec.v_size <= 512)
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        let cached = Cached::new(site, true);
        let (heads, feeds, rows) = (cached.heads, site.feeds.map(|feed| feed.operand), site.rows());
        let outputs = [site.out(), site.feeds.map_or(Arg::UNUSED, |feed| feed.values)];
        // Two groups share a core only where half of its registers hold a page and the sums.
        let resident = if heads.k_padded() + heads.v_padded() <= 128 { 2 } else { 1 };
        if site.kind() == RowKind::Prompt {
            let kernel = PromptAttention { heads, feeds, resident };
            let args = [&[cached.table, site.table(Section::Spans)][..], &cached.stashed, &outputs].concat();
            return vec![
                cached.stash(site),
                Call::new(kernel, kernel.groups(site.shape.spans), &args, &[site.shape.spans]),
            ];
        }
        let most_splits = (resident * cores(site) / heads.kv_heads).clamp(1, 32);
        let kernel = GeneratedAttention { heads, feeds, split_pages: SPLIT_PAGES, most_splits, resident };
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
