//! Products with a matrix for each head, on matrix units.

use assay_graph::Op;
use assay_kernels::cuda::{Blocks, Dealing, Factor, Operand, Packing, Product, Scatter};
use assay_kernels::product::Combine;
use assay_kernels::unpacks;

use super::tiles::{self, Rows};
use super::{Unit, products};
use crate::feeds::{Feed, OWN};
use crate::methods::Method;
use crate::packed::{FIRST, Packed};
use crate::place::{Arg, Constant};
use crate::site::{Call, Site};

pub struct Heads(pub Unit);

impl Method for Heads {
    fn name(&self) -> &'static str {
        if self.0 == Unit::Mma { "matmul_heads_mma" } else { "matmul_heads_wgmma" }
    }

    fn op(&self) -> &'static str {
        "matmul"
    }

    fn suits(&self, site: &Site) -> bool {
        let Op::HeadMatMul { weights, .. } = &site.node().op else { return false };
        let (dtype, cols) = (weights[0].dtype, weights[0].cols());
        self.0.suits(site) && unpacks(dtype) && Packing(dtype).bfloat() && cols.is_multiple_of(2)
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        let (matrix, heads) = (Packed::new(site.graph(), site.value, FIRST).matrix, site.node().op.weights().len());
        let spec =
            Blocks { experts: heads, used: heads, size: self.0.block_rows(site.class()), dealing: Dealing::Heads };
        let (rows, filled, none) = (site.rows(), spec.most(site.rows()), Arg::UNUSED);
        let operand = Operand { width: matrix.cols, stacked: self.0 == Unit::Wgmma, factor: Factor::One };
        let input = Feed::new(operand, filled * spec.size, OWN[0]);
        let prepare = if operand.stacked {
            let args = [site.plain(site.inputs()[0]), none, input.values];
            Call::new(Scatter(spec, operand), [rows * heads, 1, 1], &args, &[])
        } else {
            products::prepare(site, input, rows * heads)
        };

        let product =
            Product { matrix, input: operand, combine: Combine::Keep, feeds: None, routed: Some(spec), biased: false };
        let packed = site.constant(Constant::Packed(site.value, FIRST));
        let args = [packed, none, input.values, none, none, none, site.out(), none, none];
        let blocks = Rows { class: spec.size, blocks: spec.most(site.class()) };
        vec![prepare, tiles::call(site, self.0, product, blocks, &args, &[rows, 0])]
    }

    fn tolerance(&self, site: &Site) -> f32 {
        products::tolerance(site)
    }
}
