//! The cache and scratch memory that every attention method uses.

use assay_graph::{Attention, CacheType, Op, Pairing};
use assay_kernels::cache::{BLOCK_UNITS, Heads, Stash};
use assay_kernels::sight::Sight;

use crate::place::{Arg, Constant};
use crate::shape::Section;
use crate::site::{Call, Site};

pub struct Cached {
    pub heads: Heads,
    pub table: Arg,
    pub qkv: Arg,
    pub turns: Arg,
    /// The queries and their units, then the cache and its units.
    pub stashed: [Arg; 4],
}

fn spec<'a>(site: &Site<'a>) -> &'a Attention {
    site.node().op.attention().expect("attention methods get attention nodes")
}

impl Cached {
    /// `fragments` is `Heads::fragments`.
    pub fn heads(site: &Site, fragments: bool) -> Heads {
        let spec = spec(site);
        Heads {
            heads: spec.heads,
            kv_heads: spec.kv_heads,
            k_size: spec.k_size,
            v_size: spec.v_size,
            scale: spec.scale.to_bits(),
            window: spec.window.map_or(0, |window| window.min(u32::MAX as usize)),
            pairs: spec.rope.as_ref().map_or(0, |rope| rope.frequencies.len()),
            adjacent: spec.rope.as_ref().is_some_and(|rope| rope.pairing == Pairing::Adjacent),
            fragments,
            bytes: spec.cache == CacheType::Bits8,
        }
    }

    pub fn new(site: &Site, fragments: bool) -> Self {
        let (spec, heads) = (spec(site), Self::heads(site, fragments));
        let same_turns =
            |&value: &_| site.graph().node(value).op.attention().is_some_and(|other| other.rope == spec.rope);
        let first = site.graph().values().find(same_turns).unwrap_or(site.value);
        let turns =
            if heads.pairs > 0 { site.constant(Constant::Turns(first, site.limits.window)) } else { Arg::UNUSED };
        let (queries, blocks) = (site.rows() * heads.heads, site.limits.pages_for(spec.window) * heads.kv_heads);
        let stashed = [
            site.scratch("queries", queries * heads.k_padded() * 2),
            site.scratch("query units", queries * 4),
            site.kept(0, blocks * heads.block_halves() * 2),
            site.kept(1, blocks * BLOCK_UNITS * 4),
        ];
        let slides = spec.window.is_some() && site.limits.sliding.pages > 0;
        let table = site.table(if slides { Section::Sliding } else { Section::Rows });
        Self { heads, table, qkv: site.plain(site.inputs()[0]), turns, stashed }
    }

    /// The first arguments of a kernel that stores the step.
    pub fn storing(&self) -> Vec<Arg> {
        [&[self.table, self.qkv, self.turns][..], &self.stashed].concat()
    }

    /// What rows see, and the buffer that says so.
    pub fn sight(site: &Site) -> (Sight, Arg) {
        match site.node().op {
            Op::SinkAttention { .. } => (Sight::Sinks, site.constant(Constant::Floats(site.value, 0))),
            Op::SparseAttention { chosen, pool, .. } => {
                (Sight::Pools { pool, chosen: site.graph().node(chosen).width }, site.plain(chosen))
            }
            _ => (Sight::Window, Arg::UNUSED),
        }
    }

    /// What rows see, and the arguments of a kernel that attends once the step is stored.
    pub fn attending(&self, site: &Site) -> (Sight, Vec<Arg>) {
        let (sight, extra) = Self::sight(site);
        (sight, [&[self.table][..], &self.stashed, &[extra, site.out()]].concat())
    }

    pub fn stash(&self, site: &Site) -> Call {
        Call::new(Stash(self.heads), Stash(self.heads).groups(site.rows()), &self.storing(), &[])
    }
}
