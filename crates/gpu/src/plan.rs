//! Binds each node to a method, and lays out the stages of a step.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;

use assay_device::DeviceInfo;
use assay_graph::{Error, Graph, Limits, Op, Placement, Result, Value};

use crate::methods::{METHODS, Method};
use crate::place::{Constant, Place};
use crate::shape::Shape;
use crate::site::{SAMPLE, Site, Stage, buffer_sizes};
use crate::{feeds, packed};

/// What a plan shows for a node that is on the CPU for lack of room, and not for lack of a kernel.
pub const SPILLED: &str = "cpu (no room)";
/// And for one that only the host can do.
const EXCHANGED: &str = "cpu (between ranks)";

pub struct Planner {
    pub graph: Graph,
    pub device: DeviceInfo,
    pub banned: HashSet<&'static str>,
    /// Nodes that stay on the CPU because the device has no room for them.
    pub spilled: HashSet<Value>,
    slots: Vec<usize>,
    readers: Vec<Vec<Value>>,
    operand_slots: Vec<usize>,
    /// The first use of each weight, by its identity, so that a tied weight is uploaded once.
    first_uses: HashMap<(usize, usize, usize), (Value, usize)>,
    gains: Vec<OnceLock<f32>>,
}

impl Planner {
    pub fn new(graph: Graph, device: DeviceInfo, disabled: &[String]) -> Result<Self> {
        let mut banned = HashSet::new();
        for name in disabled {
            let named =
                |method: &&&dyn Method| [method.name(), method.op()].iter().any(|own| own.eq_ignore_ascii_case(name));
            if !METHODS.iter().any(|method| named(&method)) {
                let known: Vec<_> = METHODS.iter().map(|method| method.name()).collect();
                return Err(Error::Device(format!(
                    "there is no kernel named {name}: the kernels are {}",
                    known.join(", ")
                )));
            }
            banned.extend(METHODS.iter().filter(named).map(|method| method.name()));
        }
        let count = graph.nodes().len();
        let (mut readers, mut first_uses) = (vec![Vec::new(); count], HashMap::new());
        for value in graph.values() {
            let op = &graph.node(value).op;
            op.inputs().iter().for_each(|input| readers[input.0].push(value));
            for (index, weight) in op.weights().iter().enumerate() {
                first_uses.entry(weight.data.id()).or_insert((value, index));
            }
        }
        let (slots, gains) = (graph.slots().0, vec![OnceLock::new(); count]);
        let operand_slots = feeds::slots(&graph, &readers);
        Ok(Self { graph, device, banned, spilled: HashSet::new(), slots, readers, operand_slots, first_uses, gains })
    }

    pub fn slot(&self, value: Value) -> usize {
        self.slots[value.0]
    }

    pub fn operand_slot(&self, value: Value) -> usize {
        self.operand_slots[value.0]
    }

    pub fn readers(&self, value: Value) -> &[Value] {
        &self.readers[value.0]
    }

    pub fn stored(&self, value: Value, index: usize) -> Constant {
        let (value, index) = self.first_uses[&self.graph.node(value).op.weights()[index].data.id()];
        Constant::Stored(value, index)
    }

    /// What a product's F32 weights are multiplied by when they are packed.
    pub fn gain(&self, value: Value) -> f32 {
        *self.gains[value.0].get_or_init(|| packed::gain(self.graph.node(value).op.weights()))
    }

    pub fn choose(&self, site: &Site) -> Option<&'static dyn Method> {
        if site.op != SAMPLE && self.spilled.contains(&site.value) {
            return None;
        }
        METHODS.iter().copied().find(|m| m.op() == site.op && !self.banned.contains(m.name()) && m.suits(site))
    }

    /// The stages of a step, in order.
    pub fn stages(&self, shape: Shape, limits: Limits) -> Vec<Stage<'_>> {
        let site = |value| Site::new(self, limits, shape, value);
        let sites = self.graph.values().map(site).chain([Site { op: SAMPLE, ..site(self.graph.logits()) }]);
        let mut stages: Vec<_> =
            sites.map(|site| Stage { method: self.choose(&site), site, calls: Vec::new() }).collect();
        let absorbed = feeds::connect(&mut stages[..self.graph.nodes().len()]);
        stages.retain(|stage| stage.site.rows() > 0);
        for stage in stages.iter_mut().filter(|stage| absorbed.binary_search(&stage.site.value).is_err()) {
            stage.calls = stage.method.map_or(Vec::new(), |method| method.calls(&stage.site));
        }
        stages
    }

    /// Each buffer that steps within `limits` need, with its size.
    pub fn buffers(&self, limits: Limits) -> HashMap<Place, usize> {
        buffer_sizes(Shape::largest(limits).map(|shape| self.stages(shape, limits)).iter().flatten())
    }

    /// Kernels index 16-bit values with 32 bits.
    pub fn largest_buffer(&self) -> u64 {
        self.device.max_buffer_bytes.min(1 << 33)
    }

    pub fn placements(&self, limits: Limits) -> Vec<Placement> {
        let [prompt, generated] = Shape::largest(limits).map(|shape| self.stages(shape, limits));
        let name = |stage: &Stage| match stage.method {
            Some(method) => method.name(),
            None if matches!(stage.site.node().op, Op::Exchange { .. }) => EXCHANGED,
            None if self.spilled.contains(&stage.site.value) => SPILLED,
            None => "cpu",
        };
        Placement::count(prompt.iter().zip(&generated).flat_map(|(prompt, generated)| {
            let other = Some(name(generated)).filter(|&other| other != name(prompt));
            [Some(name(prompt)), other].into_iter().flatten().map(|kernel| (prompt.site.op, kernel.into()))
        }))
    }
}
