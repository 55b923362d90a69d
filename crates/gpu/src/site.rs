//! What a method sees of a node, and what it makes of it.

use std::collections::HashMap;
use std::sync::Arc;

use assay_device::DeviceInfo;
use assay_graph::{Graph, Limits, Node, RowKind, Value};
use assay_kernels::Kernel;

use crate::feeds::Feed;
use crate::methods::Method;
use crate::packed::Packed;
use crate::place::{Arg, Constant, Place};
use crate::plan::Planner;
use crate::shape::{Section, Shape};
use crate::weights;

#[derive(Clone, Debug)]
pub struct Call {
    pub kernel: Arc<dyn Kernel>,
    pub groups: [usize; 3],
    pub args: Vec<Arg>,
    pub words: Vec<usize>,
}

impl Call {
    pub fn new(kernel: impl Kernel + 'static, groups: [usize; 3], args: &[Arg], words: &[usize]) -> Self {
        Self { kernel: Arc::new(kernel), groups, args: args.into(), words: words.into() }
    }
}

/// One node, or the sampling after the last, in a step of one shape.
#[derive(Clone)]
pub struct Site<'a> {
    pub planner: &'a Planner,
    pub limits: Limits,
    pub shape: Shape,
    pub value: Value,
    /// The op's plain name, or `SAMPLE`.
    pub op: &'static str,
    /// Set if the first input arrives as an operand, and not as plain rows.
    pub fed: Option<Feed>,
    /// Set if the output leaves as an operand.
    pub feeds: Option<Feed>,
}

pub const SAMPLE: &str = "sample";

/// The work of one site.
pub struct Stage<'a> {
    pub site: Site<'a>,
    /// None for the CPU.
    pub method: Option<&'static dyn Method>,
    /// Empty for the CPU, and for a norm that its neighbours do.
    pub calls: Vec<Call>,
}

impl<'a> Site<'a> {
    pub fn new(planner: &'a Planner, limits: Limits, shape: Shape, value: Value) -> Self {
        Self { planner, limits, shape, value, op: planner.graph.node(value).op.name(), fed: None, feeds: None }
    }

    pub fn graph(&self) -> &'a Graph {
        &self.planner.graph
    }

    pub fn device(&self) -> &'a DeviceInfo {
        &self.planner.device
    }

    pub fn node(&self) -> &'a Node {
        self.graph().node(self.value)
    }

    /// The arithmetic that this node's rows get.
    pub fn kind(&self) -> RowKind {
        if self.node().picked { RowKind::Generated } else { self.shape.kind }
    }

    pub fn rows_of(&self, value: Value) -> usize {
        if self.graph().node(value).picked { self.shape.wants } else { self.shape.rows }
    }

    pub fn rows(&self) -> usize {
        self.rows_of(self.value)
    }

    /// All that the choice of a kernel may know of the row count, since the check tries one count of each class.
    pub fn class(&self) -> usize {
        self.rows().next_power_of_two()
    }

    /// The values that this site reads.
    pub fn inputs(&self) -> Vec<Value> {
        if self.op == SAMPLE { vec![self.value] } else { self.node().op.inputs() }
    }

    pub fn plain(&self, value: Value) -> Arg {
        let bytes = self.rows_of(value) * self.graph().node(value).width * size_of::<f32>();
        Arg { place: Place::Slot(self.planner.slot(value)), bytes }
    }

    /// The plain output, if this site writes one.
    pub fn out(&self) -> Arg {
        if self.feeds.is_some_and(|feed| !feed.plain) { Arg::UNUSED } else { self.plain(self.value) }
    }

    /// The weight of the norm that it applies to what it feeds, that operand, and the operand's factors.
    pub fn feeding(&self) -> [Arg; 3] {
        let Some(feed) = self.feeds else { return [Arg::UNUSED; 3] };
        [feed.norm.map_or(Arg::UNUSED, |norm| self.constant(Constant::Floats(norm, 0))), feed.values, feed.factors]
    }

    pub fn table(&self, section: Section) -> Arg {
        Arg { place: Place::Table(section), bytes: self.shape.table_bytes(self.limits) }
    }

    pub fn scratch(&self, name: &'static str, bytes: usize) -> Arg {
        Arg { place: Place::Scratch(name), bytes }
    }

    pub fn kept(&self, number: usize, bytes: usize) -> Arg {
        Arg { place: Place::Kept(self.value, number), bytes }
    }

    pub fn constant(&self, constant: Constant) -> Arg {
        Arg { place: Place::Constant(constant), bytes: weights::bytes(self.planner, constant) }
    }

    /// A weight of this node as its file holds it, and where it starts in that buffer, in 16-bit halves.
    pub fn stored(&self, index: usize) -> (Arg, usize) {
        self.matrix(self.planner.stored(self.value, index))
    }

    /// The same for the stack that a weight begins.
    pub fn stacked(&self, index: usize) -> (Arg, usize) {
        self.matrix(Constant::Stacked(self.value, index))
    }

    fn matrix(&self, constant: Constant) -> (Arg, usize) {
        (self.constant(constant), weights::lead(self.device(), &weights::pieces(self.graph(), constant)) / 2)
    }

    pub fn describe(&self) -> String {
        if self.op == SAMPLE { SAMPLE.into() } else { self.graph().describe(self.value) }
    }
}

/// The size that each buffer needs for all of `stages`.
pub fn buffer_sizes<'a>(stages: impl IntoIterator<Item = &'a Stage<'a>>) -> HashMap<Place, usize> {
    let mut sizes = HashMap::<Place, usize>::new();
    for arg in stages.into_iter().flat_map(Stage::args) {
        let size = sizes.entry(arg.place.buffer()).or_default();
        *size = arg.bytes.max(*size);
    }
    sizes
}

impl Stage<'_> {
    pub fn args(&self) -> Vec<Arg> {
        let site = &self.site;
        match self.method {
            Some(_) => self.calls.iter().flat_map(|call| call.args.iter().copied()).collect(),
            None => site.inputs().into_iter().chain([site.value]).map(|value| site.plain(value)).collect(),
        }
    }

    /// Its own kernels, and those that prepare its weights.
    pub fn kernels(&self) -> Vec<Arc<dyn Kernel>> {
        let repacks = self.args().into_iter().flat_map(|arg| match arg.place {
            Place::Constant(Constant::Packed(value, role)) => Packed::new(self.site.graph(), value, role).kernels(),
            _ => Vec::new(),
        });
        self.calls.iter().map(|call| call.kernel.clone()).chain(repacks.map(|kernel| Arc::new(kernel) as _)).collect()
    }
}
