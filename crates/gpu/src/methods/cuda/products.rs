//! Products on matrix units.

use assay_graph::{Finish, Op};
use assay_kernels::cuda::{Factor, Operand, Packing, Prepare, Product};

use super::Unit;
use super::tiles::{self, Rows};
use crate::feeds::{Feed, OWN};
use crate::methods::Method;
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
        let (input, prepare) = input(site, operand);
        let [gain, next, squares] = site.feeding();
        let packed = site.constant(Constant::Packed(site.value, FIRST));
        let args = [packed, Arg::UNUSED, input.values, input.factors, residual, gain, site.out(), next, squares];
        let words = [site.rows(), site.planner.gain(site.value).recip().to_bits() as usize];
        let matrix = Packed::new(site.graph(), site.value, FIRST).matrix.merged();
        let feeds = site.feeds.map(|feed| feed.operand);
        let product = Product { matrix, input: input.operand, combine, feeds, routed: None, biased: false };
        let rows = Rows { class: site.class(), blocks: 1 };
        prepare.into_iter().chain([tiles::call(site, self.0, product, rows, &args, &words)]).collect()
    }

    fn tolerance(&self, site: &Site) -> f32 {
        tolerance(site)
    }

    /// None unless the weights can be packed together.
    fn operand(&self, site: &Site) -> Option<Operand> {
        let (combine, _) = combine(site).filter(|_| self.0.suits(site))?;
        let weights = site.node().op.weights();
        let first = Packing(weights[0].dtype);
        let alike = |other: Packing| if combine.is_gate() { other == first } else { other.bfloat() == first.bfloat() };
        let factor = if first.bfloat() { Factor::One } else { Factor::Unit };
        let operand = Operand { width: weights[0].cols(), stacked: self.0 == Unit::Wgmma, factor };
        weights.iter().all(|weight| alike(Packing(weight.dtype))).then_some(operand)
    }

    fn feeds(&self, site: &Site, operand: Operand, plain: bool) -> bool {
        match &site.node().op {
            Op::MatMul { finish: Finish::Gate(_), .. } => operand.factor == Factor::One && !plain,
            Op::MatMul { weights, .. } => self.0 == Unit::Mma && weights.len() == 1 && operand.bfloat() && plain,
            _ => false,
        }
    }
}

/// A site's first input as `operand`, and the launch that makes it if no earlier stage does.
pub fn input(site: &Site, operand: Operand) -> (Feed, Option<Call>) {
    let input = site.fed.unwrap_or_else(|| Feed::new(operand, site.rows(), OWN[0]));
    (input, site.fed.is_none().then(|| prepare(site, input, site.rows())))
}

/// Writes a site's first input, taken as so many rows, to `input`.
pub fn prepare(site: &Site, input: Feed, rows: usize) -> Call {
    let args = [site.plain(site.inputs()[0]), Arg::UNUSED, input.values, input.factors, Arg::UNUSED];
    Call::new(Prepare { operand: input.operand, eps: None, plain: false }, [rows, 1, 1], &args, &[])
}

/// Rounding to f16 costs 0.03% of a sum, and to bf16 0.25%. Unpacking in bf16 costs 0.7%. A gate doubles these.
pub fn tolerance(site: &Site) -> f32 {
    match site.node().op.weights() {
        weights if weights.iter().any(|weight| weight.dtype.is_quantized()) => 0.04,
        weights if Packing(weights[0].dtype).bfloat() => 0.015,
        _ => 0.003,
    }
}
