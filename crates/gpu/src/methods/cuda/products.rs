//! Products on matrix units, and the norms that feed them.

use assay_graph::{Finish, Op, Value};
use assay_kernels::cuda::{Factor, Operand, Packing, Prepare, Product};

use super::tiles::{self, Rows};
use super::{Unit, capability};
use crate::methods::Method;
use crate::methods::portable::norm_eps;
use crate::methods::products::combine;
use crate::packed::{FIRST, Packed};
use crate::place::{Arg, Constant};
use crate::site::{Call, Site};

pub struct MatMul(pub Unit);

impl Method for MatMul {
    fn name(&self) -> &'static str {
        if self.0 == Unit::Mma { "matmul_mma" } else { "matmul_wgmma" }
    }

    fn op(&self) -> &'static str {
        "matmul"
    }

    fn suits(&self, site: &Site) -> bool {
        self.operand(site).is_some()
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        let (Some((combine, residual)), Some(operand)) = (combine(site), self.operand(site)) else { return Vec::new() };
        let input = site.fed.unwrap_or_else(|| site.feed(operand));
        let prepare = site.fed.is_none().then(|| {
            let args = [site.plain(site.inputs()[0]), Arg::UNUSED, input.values, input.factors];
            Call::new(Prepare { operand, eps: None }, [site.rows(), 1, 1], &args, &[])
        });
        let norm = site.feeds.and_then(|feed| feed.norm);
        let gain = norm.map_or(Arg::UNUSED, |norm| site.constant(Constant::Floats(norm, 0)));
        let (next, squares) = site.feeds.map_or((Arg::UNUSED, Arg::UNUSED), |feed| (feed.values, feed.factors));
        let packed = site.constant(Constant::Packed(site.value, FIRST));
        let args = [packed, Arg::UNUSED, input.values, input.factors, residual, gain, site.out(), next, squares];
        let words = [site.rows(), site.planner.gain(site.value).recip().to_bits() as usize];
        let matrix = Packed::new(site.graph(), site.value, FIRST).matrix.merged();
        let feeds = site.feeds.map(|feed| feed.operand);
        let product = Product { matrix, input: input.operand, combine, feeds, routed: false };
        let rows = Rows { class: site.class(), blocks: 1 };
        prepare.into_iter().chain(tiles::calls(site, self.0, product, rows, args, words)).collect()
    }

    fn tolerance(&self, site: &Site) -> f32 {
        tolerance(site)
    }

    /// None unless the weights can be packed together.
    fn operand(&self, site: &Site) -> Option<Operand> {
        let (combine, _) = combine(site).filter(|_| self.0.suits(site))?;
        let weights = site.node().op.weights();
        let first = Packing::of(weights[0].dtype)?;
        let alike = |other: Packing| if combine.is_gate() { other == first } else { other.bfloat() == first.bfloat() };
        let factor = if first.bfloat() { Factor::One } else { Factor::Unit };
        let operand = Operand { width: weights[0].cols(), stacked: self.0 == Unit::Wgmma, factor };
        weights.iter().all(|weight| Packing::of(weight.dtype).is_some_and(alike)).then_some(operand)
    }

    fn feeds(&self, site: &Site, operand: Operand) -> bool {
        match (&site.node().op, operand.factor) {
            (Op::MatMul { finish: Finish::Gate(_), .. }, Factor::One) => true,
            (Op::MatMul { finish: Finish::Add(_), weights, .. }, Factor::Norm { .. }) => {
                self.0 == Unit::Mma && weights.len() == 1
            }
            _ => false,
        }
    }
}

/// Rounding to f16 costs 0.03% of a sum, and to bf16 0.25%. Unpacking in bf16 costs 0.7%. A gate doubles these.
pub fn tolerance(site: &Site) -> f32 {
    match site.node().op.weights() {
        weights if weights.iter().any(|weight| weight.dtype.is_quantized()) => 0.04,
        weights if Packing(weights[0].dtype).bfloat() => 0.015,
        _ => 0.003,
    }
}

/// A norm that writes the operand of the product after it. Between generated products it needs no launch at all.
pub struct NormOperand;

impl Method for NormOperand {
    fn name(&self) -> &'static str {
        "norm_operand"
    }

    fn op(&self) -> &'static str {
        "norm"
    }

    fn suits(&self, site: &Site) -> bool {
        let next = Value(site.value.0 + 1);
        capability(site) >= 80
            && matches!(site.node().op, Op::Norm { .. })
            && next.0 < site.graph().nodes().len()
            && site.planner.takes_operand(site, next)
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        let Some(feed) = site.feeds else { return Vec::new() };
        let args =
            [site.plain(site.inputs()[0]), site.constant(Constant::Floats(site.value, 0)), feed.values, feed.factors];
        vec![Call::new(Prepare { operand: feed.operand, eps: Some(norm_eps(site)) }, [site.rows(), 1, 1], &args, &[])]
    }

    fn tolerance(&self, _: &Site) -> f32 {
        // The most that rounding to bf16 changes a value.
        1.0 / 256.0
    }

    fn feeds(&self, _: &Site, _: Operand) -> bool {
        true
    }
}
