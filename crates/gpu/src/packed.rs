//! Repacks a product's weights, on the device, into the records that CUDA's kernels read.

use assay_device::{Binding, Memory};
use assay_formats::{DType, Tensor};
use assay_graph::{Finish, Graph, Op, Result, Value};
use assay_kernels::cuda::{Matrix, Part, Repack};

use crate::machine::Machine;
use crate::place::Constant;
use crate::plan::Planner;
use crate::site::Call;
use crate::weights;

/// The role of the gate and up matrices of experts, and of all weights of an ordinary product.
pub const FIRST: usize = 0;
/// The role of the down matrices of experts.
pub const DOWN: usize = 2;

pub struct Packed {
    pub matrix: Matrix,
    /// The matrices of experts or of heads lie one after another.
    copies: usize,
    gate: bool,
    sources: Vec<Constant>,
}

/// The power of two that brings the largest F32 weight near the top of f16's range.
pub fn gain(weights: &[Tensor]) -> f32 {
    let values =
        weights.iter().filter(|weight| weight.dtype == DType::F32).flat_map(|weight| weight.data.as_chunks().0);
    let exponent = values.map(|&bytes| u32::from_le_bytes(bytes) >> 23 & 255).max();
    exponent.map_or(1.0, |exponent| 2f32.powi(141 - exponent.clamp(60, 200) as i32))
}

impl Packed {
    pub fn new(graph: &Graph, value: Value, role: usize) -> Self {
        let op = &graph.node(value).op;
        let (gate, copies, sources): (_, _, Vec<_>) = match op {
            Op::Experts { experts, .. } => {
                let roles = if role == FIRST { FIRST..DOWN } else { DOWN..DOWN + 1 };
                (role == FIRST, experts.matrices().len(), roles.map(|role| Constant::Stacked(value, role)).collect())
            }
            Op::HeadMatMul { weights, .. } => (false, weights.len(), vec![Constant::Stacked(value, FIRST)]),
            _ => {
                let gate = matches!(op, Op::MatMul { finish: Finish::Gate(_), .. });
                (gate, 1, (0..op.weights().len()).map(|index| Constant::Stored(value, index)).collect())
            }
        };
        let weights = &op.weights()[role..][..sources.len()];
        let parts: Vec<_> = weights.iter().map(|weight| (weight.dtype, weight.rows())).collect();
        Self { matrix: Matrix::new(&parts, weights[0].cols(), gate), copies, gate, sources }
    }

    pub fn bytes(&self) -> usize {
        self.copies * self.matrix.bytes()
    }

    /// The kernel for each part.
    pub fn kernels(&self) -> Vec<Repack> {
        let kernel = |part: &Part| Repack { packing: part.packing, cols: self.matrix.cols, gate: self.gate };
        self.matrix.parts.iter().map(kernel).collect()
    }

    pub fn upload(&self, machine: &mut Machine, planner: &Planner) -> Result<Binding> {
        let packed = machine.alloc(self.bytes(), Memory::Device)?;
        self.fill(machine, planner, packed).map(|()| packed).inspect_err(|_| machine.free(packed))
    }

    fn fill(&self, machine: &mut Machine, planner: &Planner, packed: Binding) -> Result<()> {
        let sources = self.sources.chunks(1 + usize::from(self.gate));
        for ((part, kernel), sources) in self.matrix.parts.iter().zip(self.kernels()).zip(sources) {
            let store = |&source: &Constant| weights::store(machine, &weights::pieces(&planner.graph, source));
            let stored = sources.iter().map(store).collect::<Result<Vec<_>>>()?;
            let gain = if part.packing.0 == DType::F32 { planner.gain(sources[0].node()) } else { 1.0 };
            let groups = [part.tiles, part.packing.records(kernel.cols), self.copies];
            let call = Call::new(kernel, groups, &[], &[part.outputs, part.tiles, gain.to_bits() as usize]);
            let to = Binding { offset: part.first_byte as u64, ..packed };
            let launch = machine.launch(&call, "matmul", vec![stored[0], stored[stored.len() - 1], to]);
            let outcome = launch.and_then(|launch| machine.run_once(&[launch]));
            stored.into_iter().for_each(|binding| machine.free(binding));
            outcome?;
        }
        Ok(())
    }
}
