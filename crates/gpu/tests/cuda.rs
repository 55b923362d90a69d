//! Tests that need NVIDIA's software: `cargo test --release --workspace --test cuda -- --ignored`.

use std::collections::HashSet;
use std::sync::Arc;

use assay_device::{Api, DeviceInfo};
use assay_formats::DType;
use assay_gpu::Options;
use assay_graph::reference::{Reference, relative_error};
use assay_graph::seeded::{Shape, attention};
use assay_graph::{
    Attention, Backend, Graph, HostBackend, KernelStatus, Limits, Output, Pairing, RowKind, Run, Sliding, Step, Want,
    Watch,
};

const LIMITS: Limits =
    Limits { window: 2048, pages: 400, prompt_rows: 2048, generated_rows: 64, slots: 1, sliding: Sliding::NONE };
const LOGITS: &[Want] = &[Want::Logits; 64];

/// Any fallback fails the test.
fn options(disabled: &[&str]) -> Options {
    let watch = Watch { on_warning: Some(Arc::new(|warning| panic!("{warning}"))), ..Watch::default() };
    let cache_dir = Some(std::env::temp_dir().join("assay-cuda-tests"));
    Options {
        disabled: disabled.iter().map(|&name| name.into()).collect(),
        cache_dir,
        device_bytes: None,
        host_bytes: 0,
        host: Box::new(|_, _| unreachable!()),
        watch,
    }
}

fn load(graph: &Graph, limits: Limits, disabled: &[&str]) -> Box<dyn Backend> {
    assay_gpu::load(assay_cuda::open().unwrap(), graph.clone(), limits, options(disabled)).unwrap()
}

fn logits(backend: &mut dyn Backend, kind: RowKind, runs: &[Run]) -> Vec<Vec<f32>> {
    let outputs = backend.step(&Step { kind, runs }).unwrap().into_iter();
    outputs.map(|output| if let Output::Logits(row) = output { row } else { panic!("asked for logits") }).collect()
}

fn tokens(len: usize, seed: u64) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..331)).collect()
}

#[test]
#[ignore = "needs NVRTC, but no GPU"]
fn tuned_kernels_compile_for_each_generation() {
    std::thread::scope(|scope| {
        for (capability, shared_bytes) in [(86, 99 << 10), (90, 227 << 10)] {
            scope.spawn(move || {
                let (name, driver) = Default::default();
                let (memory_budget, max_buffer_bytes, api) = (1 << 33, 1 << 33, Api::Cuda(capability));
                let cores = Some(100);
                let device = DeviceInfo {
                    api,
                    name,
                    driver,
                    cores,
                    memory_budget,
                    max_buffer_bytes,
                    shared_bytes,
                    host_page: None,
                };
                // The first variant of each kernel and every eighth of the rest, which keeps this quick.
                let (mut met, mut wanted) = (HashSet::new(), (0..8).cycle().map(|at| at == 0));
                for source in assay_gpu::sources(&device, |name| met.insert(name) | wanted.next().unwrap()).unwrap() {
                    assert!(source.shared_bytes <= shared_bytes, "{}", source.entry);
                    assert!(!assay_cuda::compile(&source.text, capability).unwrap().is_empty());
                }
                assert_eq!(met.contains("matmul_mma_band"), capability == 90);
            });
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_kernel_passes_its_check() {
    let checks = assay_gpu::check(assay_cuda::open().unwrap(), None, options(&[])).unwrap();
    assert!(checks.iter().any(|check| check.name == "matmul_mma"));
    assert!(checks.iter().all(|check| check.status == KernelStatus::Passed), "{checks:#?}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn models_stay_near_the_reference() {
    let small = |dtype, gain| Shape { gain, ..Shape::small(dtype) };
    let heads = |k_size, v_size| Shape {
        attention: attention(6, 2, k_size, v_size, Pairing::Halves),
        ..small(DType::F16, 1.0)
    };
    let windowed = Attention { window: Some(21), ..attention(12, 1, 34, 50, Pairing::Adjacent) };
    // A gain of 1e6 takes activations past f16's range. Quantised and f16 weights cannot hold its inverse.
    let cases = [
        (small(DType::F32, 1e6), 0.005),
        (small(DType::BF16, 1e6), 0.01),
        (small(DType::Q8_0, 30.0), 0.02),
        (Shape { rich_dtype: DType::Q6_K, ..small(DType::Q4_K, 30.0) }, 0.03),
        (Shape { width: 77, hidden: 131, attention: windowed, ..small(DType::F32, 1.0) }, 0.005),
        (heads(128, 96), 0.005),
        (heads(192, 128), 0.005),
        (heads(320, 256), 0.005),
        (heads(576, 512), 0.005),
    ];
    let (tokens, limits) = (tokens(41, 1), Limits { prompt_rows: 64, generated_rows: 2, ..LIMITS });
    for (shape, bound) in cases {
        let graph = shape.graph(2).unwrap();
        let mut reference =
            HostBackend::new(graph.clone(), Box::new(Reference::new(graph.clone())), limits, Watch::default());
        let mut gpu = load(&graph, limits, &[]);
        for (kind, range) in [(RowKind::Prompt, 0..39), (RowKind::Generated, 39..41)] {
            let runs = [Run::new(&tokens[range.clone()], range.start, &[7, 2, 5], &LOGITS[..2])];
            for (found, expected) in logits(gpu.as_mut(), kind, &runs).iter().zip(logits(&mut reference, kind, &runs)) {
                let error = relative_error(found, &expected);
                assert!(error < bound, "{shape:?}, {kind:?}: {error}");
            }
        }
    }
}

/// Reads a long prompt and generates rows after it: first alone and in one piece, then cut up and among others.
fn assert_same_bits(shape: Shape, disabled: &[&str]) {
    const PROMPT: usize = 1100;
    let gpu = &mut *load(&shape.graph(3).unwrap(), LIMITS, disabled);
    let (ours, theirs) = (tokens(PROMPT + 128, 4), tokens(700, 5));
    let (pages, moved): (Vec<u32>, Vec<u32>) = ((0..80).collect(), (80..160).rev().collect());
    let mut alone = logits(gpu, RowKind::Prompt, &[Run::new(&ours[..PROMPT], 0, &pages, &LOGITS[..1])]);
    for at in PROMPT..ours.len() {
        alone.extend(logits(gpu, RowKind::Generated, &[Run::new(&ours[at..=at], at, &pages, &LOGITS[..1])]));
    }

    let spare: Vec<u32> = (160..400).collect();
    let (mut shared, mut at) = (Vec::new(), 0);
    for (len, others) in [(1, 0), (2, 1), (7, 700), (33, 9), (77, 0), (130, 300), (250, 1), (600, 0)] {
        let own = Run::new(&ours[at..at + len], at, &moved, &LOGITS[..1]);
        let runs = [Run::new(&theirs[..others], 0, &spare, &LOGITS[..others.min(40)]), own];
        shared = logits(gpu, RowKind::Prompt, &runs[usize::from(others == 0)..]).split_off(others.min(40));
        at += len;
    }
    for (len, others) in [(1, 1), (2, 1), (1, 7), (8, 0), (3, 10), (16, 1), (1, 31), (32, 3), (64, 0)] {
        let other = |i: usize| Run::new(&theirs[i..=i], 0, &spare[i..=i], &LOGITS[..1]);
        let own = Run::new(&ours[at..at + len], at, &moved, &LOGITS[..len]);
        let runs: Vec<_> = (0..others).map(other).chain([own]).collect();
        shared.extend(logits(gpu, RowKind::Generated, &runs).split_off(others));
        at += len;
    }
    assert_eq!(shared.len(), alone.len());
    for (row, (shared, alone)) in shared.iter().zip(&alone).enumerate() {
        assert!(shared.iter().zip(alone).all(|(a, b)| a.to_bits() == b.to_bits()), "{shape:?} {disabled:?}: row {row}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn logits_do_not_depend_on_cuts_neighbours_or_pages() {
    // Large enough that steps of many rows take bands, and attention its smaller groups.
    let wide = |dtype| Shape {
        width: 2560,
        hidden: 7680,
        attention: attention(8, 4, 128, 128, Pairing::Halves),
        ..Shape::small(dtype)
    };
    assert_same_bits(Shape { rich_dtype: DType::Q6_K, ..wide(DType::Q4_K) }, &[]);
    assert_same_bits(wide(DType::BF16), &[]);
    let windowed = Attention { window: Some(700), ..attention(6, 2, 64, 64, Pairing::Adjacent) };
    assert_same_bits(Shape { attention: windowed, hidden: 300, ..Shape::small(DType::F16) }, &[]);
    assert_same_bits(Shape::small(DType::Q8_0), &["matmul_wgmma"]);
    assert_same_bits(Shape::small(DType::Q5_0), &["matmul_wgmma", "matmul_mma", "attention_mma"]);
}
