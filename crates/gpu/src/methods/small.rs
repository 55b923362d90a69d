//! Portable methods for the ops that some families add to a Llama's. Each is a function that gives a node's launches,
//! or None if the node is not one that it can run.

use assay_graph::{Op, PAGE};
use assay_kernels::cuda::Feeding;
use assay_kernels::portable::{Conv, DeltaRule, HeadNorm, Indexing, Router, Select, Sinkhorn, Values};

use super::Method;
use crate::place::{Arg, Constant};
use crate::shape::Section;
use crate::site::{Call, Site};

const FLOAT: usize = size_of::<f32>();
const LANES: usize = 32;

pub struct Small {
    pub name: &'static str,
    pub op: &'static str,
    pub calls: fn(&Site) -> Option<Vec<Call>>,
}

impl Method for Small {
    fn name(&self) -> &'static str {
        self.name
    }

    fn op(&self) -> &'static str {
        self.op
    }

    fn suits(&self, site: &Site) -> bool {
        (self.calls)(site).is_some()
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        (self.calls)(site).unwrap_or_default()
    }

    fn history(&self) -> usize {
        match self.op {
            "indexer" => 140,
            "conv" | "delta_rule" => 5,
            _ => 0,
        }
    }
}

fn table(site: &Site) -> Arg {
    site.constant(Constant::Floats(site.value, 0))
}

fn input(site: &Site, index: usize) -> Arg {
    site.inputs().get(index).map_or(Arg::UNUSED, |&input| site.plain(input))
}

/// Launches `kernel` on input `first`, and on `b` and `c`.
fn launch_values(site: &Site, kernel: Values, first: usize, [b, c]: [Arg; 2]) -> Call {
    let widths = [site.graph().node(site.inputs()[first]).width, site.node().width];
    let args = [input(site, first), b, c, site.out()];
    let Some(feed) = site.feeds else {
        return Call::new(kernel, Values::groups(widths[1], site.rows()), &args, &widths);
    };
    let kernel = Feeding { values: kernel, operand: feed.operand, plain: feed.plain };
    Call::new(kernel, kernel.groups(site.rows()), &[&args[..], &site.feeding()].concat(), &widths[..1])
}

pub fn values(site: &Site) -> Option<Vec<Call>> {
    let kernel = match site.node().op {
        Op::Affine { scale, ref bias, .. } => Values::Affine { scale, biased: bias.is_some() },
        Op::Add { .. } => Values::Add,
        Op::Gate { activation, .. } => Values::Gate(activation),
        Op::Softcap { cap, .. } => Values::Softcap(cap),
        Op::Mix { count, block: None, .. } => Values::Read(count),
        Op::Mix { count, .. } => Values::Write(count),
        _ => return None,
    };
    let second = if site.node().op.weights().is_empty() { input(site, 1) } else { table(site) };
    Some(vec![launch_values(site, kernel, 0, [second, input(site, 2)])])
}

pub fn gather(site: &Site) -> Option<Vec<Call>> {
    let part = |part| {
        launch_values(site, Values::Gather, part, [site.constant(Constant::Columns(site.value, part)), Arg::UNUSED])
    };
    Some((0..site.inputs().len()).map(part).collect())
}

pub fn head_norm(site: &Site) -> Option<Vec<Call>> {
    let Op::HeadNorm { weight, eps, .. } = &site.node().op else { return None };
    let (kernel, width) = (HeadNorm { size: weight.cols(), eps: *eps }, site.node().width);
    let args = [input(site, 0), table(site), site.out()];
    Some(vec![Call::new(kernel, kernel.groups(width, site.rows()), &args, &[weight.rows(), width])])
}

pub fn router(site: &Site) -> Option<Vec<Call>> {
    let Op::Router { table: biases, spec, .. } = &site.node().op else { return None };
    let kernel = Router { experts: biases.cols(), routing: *spec };
    let call = Call::new(kernel, [site.rows(), 1, 1], &[input(site, 0), table(site), site.out()], &[]);
    (spec.used <= LANES && spec.groups <= LANES).then(|| vec![call])
}

pub fn hyper_connection(site: &Site) -> Option<Vec<Call>> {
    let Op::Sinkhorn { spec, .. } = site.node().op else { return values(site) };
    let call = Call::new(Sinkhorn(spec), [site.rows(), 1, 1], &[input(site, 0), table(site), site.out()], &[]);
    (spec.streams * spec.streams <= LANES).then(|| vec![call])
}

/// `WARPS` is `DeltaRule::warps`.
pub fn recurrent<const WARPS: usize>(site: &Site) -> Option<Vec<Call>> {
    let state = site.kept(0, site.limits.slots.max(1) * site.node().op.state_floats() * FLOAT);
    let tables = [site.table(Section::Rows), site.table(Section::Runs)];
    let inputs = site.inputs().into_iter().map(|input| site.plain(input));
    let args: Vec<_> = tables.into_iter().chain(inputs).chain([table(site), state, site.out()]).collect();
    let (rows, runs) = (site.rows(), site.shape.runs());
    Some(vec![match site.node().op {
        Op::Conv { ref weight, .. } => {
            let kernel = Conv { channels: weight.rows(), taps: weight.cols() };
            Call::new(kernel, kernel.groups(rows, runs), &args, &[rows])
        }
        Op::DeltaRule { spec, .. } => {
            let kernel = DeltaRule { spec, warps: WARPS };
            Call::new(kernel, kernel.groups(runs), &args, &[])
        }
        _ => return None,
    }])
}

pub fn indexer(site: &Site) -> Option<Vec<Call>> {
    let Op::Indexer { spec, .. } = site.node().op else { return None };
    let (rows, most) = (site.rows(), site.limits.window.div_ceil(spec.pool));
    let (places, x) = (site.table(Section::Rows), input(site, 0));
    let cache = site.kept(0, site.limits.pages * PAGE * Indexing::cached(spec) * FLOAT);
    let scores = site.scratch("scores", rows * most * FLOAT);
    let pass = |kernel: Indexing, args: &[Arg], words: &[usize]| Call::new(kernel, kernel.groups(rows), args, words);
    Some(vec![
        pass(Indexing::Store(spec), &[places, x, table(site), cache], &[]),
        pass(Indexing::Pool(spec), &[places, cache], &[]),
        pass(Indexing::Score(spec), &[places, x, cache, scores], &[most]),
        Call::new(Select, [rows, 1, 1], &[places, scores, site.out()], &[spec.pool, spec.chosen, most]),
    ])
}
