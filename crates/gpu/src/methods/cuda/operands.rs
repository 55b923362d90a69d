//! Small ops that write the operands of the products after them.

use assay_graph::Op;
use assay_kernels::cuda::{Factor, Operand, Prepare};

use super::capability;
use crate::feeds;
use crate::methods::{Method, portable, small};
use crate::place::Constant;
use crate::site::{Call, Site};

/// The most that rounding to bf16 changes a value.
const ROUNDING: f32 = 1.0 / 256.0;

/// Between generated products it needs no launch at all.
pub struct NormOperand;

impl Method for NormOperand {
    fn name(&self) -> &'static str {
        "norm_operand"
    }

    fn op(&self) -> &'static str {
        "norm"
    }

    fn suits(&self, site: &Site) -> bool {
        capability(site) >= 80
            && matches!(site.node().op, Op::Norm { .. })
            && feeds::readers(site).iter().any(|(_, operand)| operand.is_some())
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        let Some(feed) = site.feeds else { return vec![portable::norm(site, 256)] };
        let gain = site.constant(Constant::Floats(site.value, 0));
        let args = [site.plain(site.inputs()[0]), gain, feed.values, feed.factors, site.out()];
        let kernel = Prepare { operand: feed.operand, eps: Some(portable::norm_eps(site)), plain: feed.plain };
        vec![Call::new(kernel, [site.rows(), 1, 1], &args, &[])]
    }

    fn tolerance(&self, _: &Site) -> f32 {
        ROUNDING
    }

    fn feeds(&self, _: &Site, operand: Operand, _: bool) -> bool {
        !matches!(operand.factor, Factor::Norm { .. })
    }
}

pub struct ValuesOperand {
    pub name: &'static str,
    pub op: &'static str,
}

impl Method for ValuesOperand {
    fn name(&self) -> &'static str {
        self.name
    }

    fn op(&self) -> &'static str {
        self.op
    }

    fn suits(&self, site: &Site) -> bool {
        let is_taken = || feeds::readers(site).iter().any(|(_, operand)| operand.is_some_and(Operand::bfloat));
        capability(site) >= 80 && small::values(site).is_some() && (is_taken() || feeds::past_norm(site).is_some())
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        small::values(site).unwrap_or_default()
    }

    fn tolerance(&self, _: &Site) -> f32 {
        ROUNDING
    }

    fn feeds(&self, _: &Site, operand: Operand, _: bool) -> bool {
        operand.bfloat()
    }
}
