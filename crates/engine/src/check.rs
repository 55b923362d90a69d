//! Holds a device's kernels against the reference.

use assay_formats::DType;
use assay_graph::reference::{Reference, matmul_column, relative_error};
use assay_graph::seeded::{self, Shape};
use assay_graph::{
    CacheType, Graph, HostBackend, HostOps, KernelCheck, KernelStatus, Limits, Op, PAGE, Pairing, RowKind, Run,
    Sliding, Step, Value, Want, every_op,
};

use crate::device::{Target, check_gpu, on_device};
use crate::{ModelFiles, Options, Result, load};

/// Rows of a prompt, and then of generated steps, on both sides of the usual tile sizes.
const STEPS: [(RowKind, usize); 4] =
    [(RowKind::Prompt, 37), (RowKind::Prompt, 2), (RowKind::Generated, 1), (RowKind::Generated, 5)];
const LIMITS: Limits =
    Limits { window: 3 * PAGE, pages: 3, prompt_rows: 64, generated_rows: 8, slots: 1, sliding: Sliding::NONE };
/// A product is compared on this many columns, which keeps the reference quick on a large model.
const COLUMNS: usize = 96;
/// The relative error of fewer values than this says little.
const FEWEST_VALUES: usize = 16;

/// What [`check`] found.
#[derive(Clone, Debug)]
pub struct CheckReport {
    pub device: String,
    pub kernels: Vec<KernelCheck>,
}

impl CheckReport {
    pub fn passed(&self) -> bool {
        self.kernels.iter().all(|kernel| kernel.status != KernelStatus::Failed)
    }
}

/// Tests the kernels of the device in `options`, ignoring passes that were cached. With a model, it compares that
/// model's own activations op by op.
pub fn check(model: Option<&ModelFiles>, options: &Options) -> Result<CheckReport> {
    on_device(options, |target| check_on(target, model, options))
}

fn check_on(target: Target, model: Option<&ModelFiles>, options: &Options) -> Result<CheckReport> {
    if let Some(files) = model {
        load::fit(files, files.outline(), None, &target, &Options { window: Some(LIMITS.window), ..options.clone() })?;
    }
    let graph = model.map(|files| files.checkpoint().graph(files.default_window())).transpose()?;
    let graph = graph.map(|graph| graph.with_cache(options.cache_type));
    let host = match target {
        Target::Host(host) => host,
        Target::Gpu(gpu) => return check_gpu(gpu, graph.as_ref(), options),
    };
    let mut report = CheckReport { device: String::new(), kernels: Vec::new() };
    for graph in graph.map_or_else(seeded_graphs, |graph| Ok(vec![graph]))? {
        let ops = host.ops(&graph, LIMITS, options)?;
        report.device = ops.device();
        compare(&graph, model.is_some(), ops, options, &mut report.kernels)?;
    }
    Ok(report)
}

/// Every weight type, with attention of several shapes among them, every op, and an 8-bit cache.
fn seeded_graphs() -> Result<Vec<Graph>> {
    let heads = [(4, 2, 64, 64), (8, 1, 128, 96), (2, 2, 192, 128), (8, 4, 80, 32)];
    let graph = |(seed, &dtype): (usize, &DType)| -> Result<Graph> {
        let (heads, kv_heads, k_size, v_size) = heads[seed % heads.len()];
        let pairing = [Pairing::Adjacent, Pairing::Halves][seed / 4 % 2];
        let attention = seeded::attention(heads, kv_heads, k_size, v_size, pairing);
        Ok(Shape { layers: 1, attention, ..Shape::small(dtype) }.graph(seed as u64)?)
    };
    let others = [every_op::graph(DType::Q8_0, 1)?, graph((1, &DType::F16))?.with_cache(CacheType::Bits8)];
    DType::ALL.iter().enumerate().map(graph).chain(others.map(Ok)).collect()
}

/// Gives the reference each node's real inputs, so that an error is charged to the node that made it.
fn compare(
    graph: &Graph,
    trained: bool,
    ops: Box<dyn HostOps>,
    options: &Options,
    checks: &mut Vec<KernelCheck>,
) -> Result<()> {
    let names: Vec<String> = graph.values().map(|value| ops.kernel(value)).collect();
    let mut backend = HostBackend::new(graph.clone(), ops, LIMITS, options.watch.clone());
    let (mut reference, mut rng, mut start) = (Reference::new(graph.clone()), fastrand::Rng::with_seed(1), 0);
    for (kind, rows) in STEPS {
        let tokens: Vec<u32> = (0..rows).map(|_| rng.u32(..graph.vocabulary() as u32)).collect();
        let wants = &[Want::Logits; 3][..rows.min(3)];
        let step = Step { kind, runs: &[Run::new(&tokens, start, &[2, 0, 1], wants)] };
        backend.trace(&step, |value, inputs, found| {
            options.watch.progress("checking", value.0 as u64 + 1, names.len() as u64);
            let error = worst_row(graph, &mut reference, value, &step, inputs, found)?;
            record(checks, graph, value, &names[value.0], error, tolerance(&graph.node(value).op, trained));
            Ok(())
        })?;
        start += rows;
    }
    Ok(())
}

fn worst_row(
    graph: &Graph,
    reference: &mut Reference,
    value: Value,
    step: &Step,
    inputs: &[&[f32]],
    found: &[f32],
) -> assay_graph::Result<f32> {
    let node = graph.node(value);
    let mut expected = found.to_vec();
    let mut columns: Vec<usize> = (0..node.width).collect();
    if let Op::MatMul { weights, finish, .. } = &node.op {
        // The largest columns are kept in the sample, since a few outliers can make up most of a row's length.
        let size = |column: &usize| found[*column..].iter().step_by(node.width).fold(0f32, |top, x| top.max(x.abs()));
        columns.sort_by_cached_key(|column| std::cmp::Reverse(size(column).to_bits()));
        columns.truncate(COLUMNS / 4);
        columns.extend((0..COLUMNS).map(|index| index * (node.width - 1) / (COLUMNS - 1)));
        for &column in &columns {
            let slots = expected[column..].iter_mut().step_by(node.width);
            slots.zip(matmul_column(weights, *finish, inputs, column)).for_each(|(slot, result)| *slot = result);
        }
    } else {
        reference.run(value, step, inputs, &mut expected)?;
    }
    // A row of a few values can cancel to nothing by chance, so such rows are compared in groups.
    let len = node.width * COLUMNS.div_ceil(node.width);
    let sample = |rows: &[f32]| -> Vec<f32> {
        rows.chunks(node.width).flat_map(|row| columns.iter().map(|&column| row[column])).collect()
    };
    let groups = found.chunks(len).zip(expected.chunks(len)).filter(|(found, _)| found.len() >= FEWEST_VALUES);
    let errors = groups.map(|(found, expected)| relative_error(&sample(found), &sample(expected)));
    Ok(if found.iter().all(|x| x.is_finite()) { errors.fold(0.0, f32::max) } else { f32::INFINITY })
}

/// What rounding can explain. A wrong index or scale gives an error near 1.
fn tolerance(op: &Op, trained: bool) -> f32 {
    // A trained model's activations have outliers, which coarsen the rounding of their neighbours.
    let outliers = if trained { 4.0 } else { 1.0 };
    outliers
        * match op {
            // Activations are rounded to 8 bits for quantised weights, and to 16 for 16-bit ones.
            Op::MatMul { .. } | Op::HeadMatMul { .. } | Op::Experts { .. } => {
                if op.weights().iter().any(|weight| weight.dtype.is_quantized()) { 0.05 } else { 0.02 }
            }
            _ if op.attention().is_some_and(|spec| spec.cache == CacheType::Bits8) => 0.05,
            // The cache holds 16-bit numbers.
            _ if op.cached_per_position() > 0 => 0.02,
            _ => 1e-4,
        }
}

fn record(checks: &mut Vec<KernelCheck>, graph: &Graph, value: Value, name: &str, error: f32, tolerance: f32) {
    let op = &graph.node(value).op;
    let known = checks.iter().position(|check| check.name == name && check.op == op.name());
    let index = known.unwrap_or_else(|| {
        let status = KernelStatus::Passed;
        checks.push(KernelCheck { name: name.into(), op: op.name(), status, error: None, reason: None });
        checks.len() - 1
    });
    let check = &mut checks[index];
    check.error = Some(check.error.unwrap_or(0.0).max(error));
    if error > tolerance && check.status == KernelStatus::Passed {
        check.status = KernelStatus::Failed;
        check.reason = Some(format!("{} differs from the reference by {error:.1e}", graph.describe(value)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reference, with the last value of each norm's output spoiled.
    struct Spoiled(Graph, Reference);

    impl HostOps for Spoiled {
        fn device(&self) -> String {
            "spoiled".into()
        }

        fn kernel(&self, node: Value) -> String {
            self.0.node(node).op.name().into()
        }

        fn run(&mut self, node: Value, step: &Step, inputs: &[&[f32]], out: &mut [f32]) -> assay_graph::Result<()> {
            self.1.run(node, step, inputs, out)?;
            out[out.len() - 1] += f32::from(self.kernel(node) == "norm");
            Ok(())
        }

        fn bandwidth(&mut self) -> assay_graph::Result<f64> {
            self.1.bandwidth()
        }
    }

    #[test]
    fn only_the_bad_kernel_is_blamed() {
        let (graph, mut checks) = (Shape::small(DType::Q8_0).graph(1).unwrap(), Vec::new());
        let ops = Box::new(Spoiled(graph.clone(), Reference::new(graph.clone())));
        compare(&graph, false, ops, &Options::default(), &mut checks).unwrap();
        let failed: Vec<_> = checks.iter().filter(|check| check.status == KernelStatus::Failed).collect();
        assert_eq!((checks.len(), failed.len(), failed[0].op), (5, 1, "norm"));
        assert!(failed[0].reason.as_ref().unwrap().starts_with("norm (node 1, attention_norm)"));
    }
}
