//! The full check that a user asks for: every method that could run, with no trust in earlier passes.

use std::collections::{BTreeMap, HashSet};

use assay_device::{Api, Device, DeviceInfo, Source};
use assay_formats::{DType, seeded};
use assay_graph::seeded::{Shape, attention};
use assay_graph::{
    Activation, Attention, CacheType, Finish, Graph, KernelCheck, KernelStatus, Limits, Pairing, Result, Sliding,
    every_op,
};

use crate::Options;
use crate::backend::Gpu;
use crate::check::{self, Verdict};
use crate::machine::{Machine, device_error};
use crate::methods::METHODS;
use crate::plan::Planner;

const WIDE: Limits =
    Limits { window: 64, pages: 4, prompt_rows: 512, generated_rows: 32, slots: 1, sliding: Sliding::NONE };
const NARROW: Limits = Limits { prompt_rows: 1, generated_rows: 1, ..WIDE };

/// Small models that between them reach every op, weight type and cache type, every size class, and heads and widths that fill
/// no tile.
fn seeded(device: &DeviceInfo) -> Result<Vec<(Graph, Limits)>> {
    let heads = attention(8, 2, 128, 96, Pairing::Halves);
    let usual = Shape { rich_dtype: DType::Q6_K, attention: heads, ..Shape::small(DType::Q4_K) };
    let windowed = Attention { window: Some(41), ..attention(10, 1, 50, 22, Pairing::Halves) };
    let odd = Shape { layers: 1, width: 92, hidden: 141, attention: windowed, ..Shape::small(DType::BF16) };
    let few_rows = |generated_rows| Limits { prompt_rows: 64, generated_rows, ..WIDE };
    let narrow_cache = odd.graph(1).map(|graph| graph.with_cache(CacheType::Bits8));
    let models = [
        (usual.graph(1), WIDE),
        (odd.graph(1), few_rows(4)),
        (narrow_cache, few_rows(4)),
        (every_op::graph(DType::Q4_K, 1), few_rows(2)),
    ];
    let types = DType::ALL.iter().filter(|&&dtype| assay_kernels::unpacks(dtype)).map(|&dtype| (reader(dtype), NARROW));
    let hopper = device.cores.filter(|_| matches!(device.api, Api::Cuda(90..)));
    let latent =
        Shape { layers: 1, attention: attention(3, 1, 320, 288, Pairing::Halves), ..Shape::small(DType::BF16) };
    let large_heads = device.cores.map(|_| (latent.graph(1), Limits { prompt_rows: 32, ..NARROW }));
    let large = hopper.map(|cores| (tall(cores as usize), Limits { prompt_rows: 1, ..WIDE }));
    models
        .into_iter()
        .chain(large_heads)
        .chain(large)
        .chain(types)
        .map(|(graph, limits)| Ok((graph?, limits)))
        .collect()
}

/// The least graph that has a weight type read by an embedding, by a gate and by a plain product.
fn reader(dtype: DType) -> Result<Graph> {
    let matrix = |rows, seed| seeded::tensor(&format!("{dtype} weights"), dtype, &[rows, 512], 0.05, seed);
    let mut graph = Graph::default();
    let x = graph.embed(matrix(9, 1)?)?;
    graph.matmul(x, vec![matrix(75, 2)?, matrix(75, 3)?], Finish::Gate(Activation::Silu))?;
    let picked = graph.pick(x);
    graph.matmul(picked, vec![matrix(9, 4)?], Finish::Keep)?;
    Ok(graph)
}

/// A gate that is tall enough, on so many cores, to be taken in bands.
fn tall(cores: usize) -> Result<Graph> {
    let matrix = |rows, seed| seeded::tensor("tall weights", DType::Q4_K, &[rows, 2304], 0.02, seed);
    let mut graph = Graph::default();
    let x = graph.embed(matrix(9, 1)?)?;
    let x = graph.pick(x);
    let gated =
        graph.matmul(x, vec![matrix(60 * cores, 2)?, matrix(60 * cores, 3)?], Finish::Gate(Activation::Silu))?;
    graph.gather(&[gated], 0..9)?;
    Ok(graph)
}

/// Bans the tuned methods that the plan uses, so that those under them come up. Returns whether there were any.
fn descend(planner: &mut Planner, limits: Limits) -> bool {
    let used: HashSet<_> = planner.placements(limits).into_iter().map(|placed| placed.kernel).collect();
    let tuned =
        METHODS.iter().map(|method| method.name()).filter(|name| used.contains(*name) && !name.ends_with("_portable"));
    let before = planner.banned.len();
    planner.banned.extend(tuned);
    planner.banned.len() > before
}

/// Tests the kernels that `graph` would use, and then its real activations. With no graph, tests every kernel.
pub fn check(device: Box<dyn Device>, graph: Option<&Graph>, options: Options) -> Result<Vec<KernelCheck>> {
    let mut verdicts = Vec::new();
    if let Some(graph) = graph {
        let mut gpu = Gpu::new(device, graph.clone(), WIDE, options)?;
        gpu.fit()?;
        verdicts = check::settle(&mut gpu.machine, &mut gpu.planner, gpu.limits, false)?;
        gpu.install()?;
        verdicts.extend(check::compare_activations(&mut gpu)?);
    } else {
        let mut machine = Machine::new(device, options.cache_dir.as_deref(), options.watch);
        let kernels = all_kernels(machine.device.info(), &options.disabled)?;
        machine.build(kernels.into_values())?;
        for (graph, limits) in seeded(machine.device.info())? {
            let mut planner = Planner::new(graph, machine.device.info().clone(), &options.disabled)?;
            loop {
                verdicts.extend(check::settle(&mut machine, &mut planner, limits, false)?);
                if !descend(&mut planner, limits) {
                    break;
                }
            }
            machine.keep_constants(|_| false);
        }
    }
    Ok(METHODS
        .iter()
        .filter_map(|method| summarize(verdicts.iter().filter(|verdict| verdict.name == method.name())))
        .collect())
}

/// A method's first failure, or else its worst error.
fn summarize<'a>(verdicts: impl Iterator<Item = &'a Verdict> + Clone) -> Option<KernelCheck> {
    let with = |status| verdicts.clone().find(|verdict| verdict.status == status);
    let worst = || verdicts.clone().max_by(|a, b| a.error.unwrap_or(0.0).total_cmp(&b.error.unwrap_or(0.0)));
    let Verdict { name, op, status, error, reason } =
        with(KernelStatus::Failed).or(with(KernelStatus::Unavailable)).or_else(worst)?.clone();
    Some(KernelCheck { name: name.into(), op, status, error, reason })
}

type Labelled = (std::sync::Arc<dyn assay_kernels::Kernel>, &'static str);

fn all_kernels(device: &DeviceInfo, disabled: &[String]) -> Result<BTreeMap<String, Labelled>> {
    let mut kernels = BTreeMap::new();
    for (graph, limits) in seeded(device)? {
        let mut planner = Planner::new(graph, device.clone(), disabled)?;
        loop {
            for (_, stage) in check::distinct(&planner, limits) {
                kernels
                    .extend(stage.kernels().into_iter().map(|kernel| (format!("{kernel:?}"), (kernel, stage.site.op))));
            }
            if !descend(&mut planner, limits) {
                break;
            }
        }
    }
    Ok(kernels)
}

/// The sources of the kernels that `check` would run on such a device, for compilers that need no GPU. `wanted` is asked
/// about each variant, by its kernel's name.
pub fn sources(device: &DeviceInfo, mut wanted: impl FnMut(&'static str) -> bool) -> Result<Vec<Source>> {
    let kernels = all_kernels(device, &[])?.into_values().filter(|(kernel, _)| wanted(kernel.name()));
    kernels.map(|(kernel, op)| assay_kernels::emit(kernel.as_ref(), op, device.api).map_err(device_error)).collect()
}
