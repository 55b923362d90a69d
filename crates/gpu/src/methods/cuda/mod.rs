//! Methods for NVIDIA's matrix units.

mod attention;
mod experts;
mod heads;
mod operands;
mod products;
mod tiles;

use assay_device::Api;
use assay_graph::RowKind;

use crate::site::Site;

pub use attention::AttentionMma;
pub use experts::Experts;
pub use heads::Heads;
pub use operands::{NormOperand, ValuesOperand};
pub use products::MatMul;

/// The instructions that a product uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Mma,
    /// Hopper's, for prompt rows.
    Wgmma,
}

impl Unit {
    fn suits(self, site: &Site) -> bool {
        match self {
            Unit::Mma => capability(site) >= 80,
            Unit::Wgmma => capability(site) == 90 && site.kind() == RowKind::Prompt,
        }
    }

    /// The size of a routed product's blocks, for about so many rows.
    fn block_rows(self, rows: usize) -> usize {
        let (least, most) = if self == Unit::Mma { (8, 32) } else { (16, 128) };
        rows.next_power_of_two().clamp(least, most)
    }
}

fn capability(site: &Site) -> u32 {
    if let Api::Cuda(capability) = site.device().api { capability } else { 0 }
}

fn cores(site: &Site) -> usize {
    site.device().cores.unwrap_or(64) as usize
}
