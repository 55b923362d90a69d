//! Has stages write the operands of the products after them, which spares a launch for each, and absorbs norms.

use assay_graph::{Graph, Op, RowKind, Value};
use assay_kernels::cuda::{Factor, Operand};

use crate::methods::Method;
use crate::place::{Arg, Place};
use crate::site::{Site, Stage};

/// The slots of operands that last for one stage.
pub const OWN: [usize; 2] = [0, 1];

/// An operand on its way from the stage that writes it to the products that read it.
#[derive(Clone, Copy, Debug)]
pub struct Feed {
    pub operand: Operand,
    pub values: Arg,
    pub factors: Arg,
    /// Whether the writer also writes its own plain rows.
    pub plain: bool,
    /// A norm that the writer applies on the way.
    pub norm: Option<Value>,
}

impl Feed {
    pub fn new(operand: Operand, rows: usize, slot: usize) -> Self {
        let values = Arg {
            place: Place::Operand { slot, width: operand.width, stacked: operand.stacked },
            bytes: operand.bytes(rows),
        };
        let factors =
            Arg { place: Place::Factors { slot }, bytes: (rows * operand.factors()).max(4) * size_of::<f32>() };
        Self { operand, values, factors, plain: false, norm: None }
    }
}

/// For each value, the first of two slots for its operands. They are its own from the node before it, which may write
/// one, until its last product.
pub fn slots(graph: &Graph, readers: &[Vec<Value>]) -> Vec<usize> {
    let mut ends = Vec::<usize>::new();
    let slot = |(x, readers): (usize, &Vec<Value>)| {
        let last = readers.iter().rfind(|&&reader| {
            matches!(graph.node(reader).op, Op::MatMul { x: input, .. } | Op::Experts { x: input, .. } if input.0 == x)
        })?;
        let free = ends.iter().position(|&end| end + 1 < x).unwrap_or(ends.len());
        ends.resize(ends.len().max(free + 1), 0);
        ends[free] = last.0;
        Some(OWN.len() + 2 * free)
    };
    readers.iter().enumerate().map(slot).map(Option::unwrap_or_default).collect()
}

/// Each reader of a site's value, with the operand as which it would take it.
pub fn readers(site: &Site) -> Vec<(Value, Option<Operand>)> {
    let operand = |reader: Value| {
        let reader = Site::new(site.planner, site.limits, site.shape, reader);
        let inputs = reader.inputs();
        // A second use needs plain rows anyway.
        (inputs[0] == site.value && !inputs[1..].contains(&site.value)).then_some(())?;
        matches!(reader.op, "matmul" | "experts").then(|| site.planner.choose(&reader)?.operand(&reader))?
    };
    site.planner.readers(site.value).iter().map(|&reader| (reader, operand(reader))).collect()
}

/// If the next node is a norm of this one, the operand that takes it past that norm. Prompts have rows enough to repay
/// a launch.
pub fn past_norm(site: &Site) -> Option<Operand> {
    let next = Value(site.value.0 + 1);
    let Op::Norm { x, eps, .. } = site.graph().nodes().get(next.0)?.op else { return None };
    let norm = Site::new(site.planner, site.limits, site.shape, next);
    (x == site.value && site.kind() == RowKind::Generated && site.planner.choose(&norm).is_some()).then_some(())?;
    let operand = readers(&norm).into_iter().find_map(|(_, operand)| operand.filter(|operand| operand.bfloat()))?;
    Some(Operand { factor: Factor::Norm { eps }, ..operand })
}

/// What a method can write for the readers that are `unfed`: the operand of the first that takes one.
fn direct(site: &Site, method: &dyn Method, unfed: &[(Value, Option<Operand>)]) -> Option<Feed> {
    let operand = unfed.iter().find_map(|&(_, operand)| operand)?;
    let needs_plain = unfed.iter().any(|&(_, other)| other != Some(operand));
    let plain = [needs_plain, true].into_iter().find(|&plain| method.feeds(site, operand, plain))?;
    Some(Feed { plain, ..Feed::new(operand, site.rows(), site.planner.operand_slot(site.value)) })
}

/// What it can write for the readers of a norm after it. That norm may still write another operand, in its first slot.
fn normed(site: &Site, method: &dyn Method) -> Option<Feed> {
    let operand = past_norm(site).filter(|&operand| method.feeds(site, operand, true))?;
    let norm = Value(site.value.0 + 1);
    Some(Feed { plain: true, norm: Some(norm), ..Feed::new(operand, site.rows(), site.planner.operand_slot(norm) + 1) })
}

/// Connects the stage of each node, in order. Returns the norms that are left with nothing to do.
pub fn connect(stages: &mut [Stage]) -> Vec<Value> {
    let mut absorbed = Vec::new();
    for index in 0..stages.len() {
        let Stage { site, method: Some(method), .. } = &stages[index] else { continue };
        let is_fed = |reader: &Site| reader.fed.is_some() && reader.inputs()[0] == site.value;
        let (fed, unfed): (Vec<_>, Vec<_>) =
            readers(site).into_iter().partition(|(reader, _)| is_fed(&stages[reader.0].site));
        absorbed.extend((unfed.is_empty() && !fed.is_empty()).then_some(site.value));

        let Some(feed) = normed(site, *method).or_else(|| direct(site, *method, &unfed)) else { continue };
        let takes = |own: Operand| (own.bfloat(), own.stacked) == (feed.operand.bfloat(), feed.operand.stacked);
        for (reader, operand) in feed.norm.map_or(unfed, |norm| readers(&stages[norm.0].site)) {
            if operand.is_some_and(takes) {
                stages[reader.0].site.fed = Some(feed);
            }
        }
        stages[index].site.feeds = Some(feed);
    }
    absorbed
}
