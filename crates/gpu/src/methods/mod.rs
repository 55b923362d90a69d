//! The ways to run each op on a GPU. A method's name is what users see, and disable, as a kernel.

mod attention;
mod cuda;
mod portable;
mod products;
mod simdgroup;
mod small;

use assay_kernels::cuda::Operand;

use crate::site::{Call, Site};
use products::{Products, Style};
use small::Small;

/// Best first. "Supported" means that a method suits a node and that its kernels compile, fit and pass.
pub static METHODS: &[&dyn Method] = &[
    &cuda::MatMul(cuda::Unit::Wgmma),
    &cuda::MatMul(cuda::Unit::Mma),
    &cuda::Heads(cuda::Unit::Wgmma),
    &cuda::Heads(cuda::Unit::Mma),
    &cuda::Experts(cuda::Unit::Wgmma),
    &cuda::Experts(cuda::Unit::Mma),
    &cuda::AttentionMma,
    &cuda::NormOperand,
    &cuda::ValuesOperand { name: "add_operand", op: "add" },
    &cuda::ValuesOperand { name: "gate_operand", op: "gate" },
    &cuda::ValuesOperand { name: "hyper_connection_operand", op: "hyper_connection" },
    &Products { name: "matmul_simdgroup", op: "matmul", style: Style::Tiles },
    &Products { name: "matmul_vectors", op: "matmul", style: Style::Vectors },
    &Products { name: "experts_simdgroup", op: "experts", style: Style::Tiles },
    &Products { name: "experts_vectors", op: "experts", style: Style::Vectors },
    &simdgroup::Attention,
    &simdgroup::Norm,
    &Small { name: "delta_rule_wide", op: "delta_rule", calls: small::recurrent::<8> },
    &portable::Embed,
    &portable::Input,
    &portable::Norm,
    &Products { name: "matmul_portable", op: "matmul", style: Style::Portable },
    &portable::Attention,
    &portable::Pick,
    &portable::Sample,
    &Products { name: "experts_portable", op: "experts", style: Style::Portable },
    &Small { name: "head_norm_portable", op: "norm", calls: small::head_norm },
    &Small { name: "affine_portable", op: "affine", calls: small::values },
    &Small { name: "add_portable", op: "add", calls: small::values },
    &Small { name: "gate_portable", op: "gate", calls: small::values },
    &Small { name: "softcap_portable", op: "softcap", calls: small::values },
    &Small { name: "gather_portable", op: "gather", calls: small::gather },
    &Small { name: "router_portable", op: "router", calls: small::router },
    &Small { name: "conv_portable", op: "conv", calls: small::recurrent::<2> },
    &Small { name: "delta_rule_portable", op: "delta_rule", calls: small::recurrent::<2> },
    &Small { name: "indexer_portable", op: "indexer", calls: small::indexer },
    &Small { name: "hyper_connection_portable", op: "hyper_connection", calls: small::hyper_connection },
];

pub trait Method: Sync {
    fn name(&self) -> &'static str;

    fn op(&self) -> &'static str;

    /// Whether it can run a site of its op. This may depend on the kind of row, but never on how many there are, or
    /// a row's bits would. An op that keeps a cache must get the same answer for both kinds.
    fn suits(&self, site: &Site) -> bool;

    /// The launches. Which kernels they use may depend on `Site::class`, and not otherwise on the step's size.
    fn calls(&self, site: &Site) -> Vec<Call>;

    /// The largest error that a right kernel gives in a row, over the length of the row.
    fn tolerance(&self, _site: &Site) -> f32 {
        1e-3
    }

    /// The form in which it reads its first input, if not as plain rows.
    fn operand(&self, _site: &Site) -> Option<Operand> {
        None
    }

    /// Whether it can write an operand, with or without its `plain` rows.
    fn feeds(&self, _site: &Site, _operand: Operand, _plain: bool) -> bool {
        false
    }

    /// Positions that a check must fill before it reaches every path of the kernels.
    fn history(&self) -> usize {
        0
    }
}
