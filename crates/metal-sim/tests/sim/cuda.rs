//! CUDA's text on the simulator. CI leaves out the tests named `everything`.

use assay_formats::{DType, seeded};
use assay_graph::seeded::Shape;
use assay_graph::{Activation, Finish, Graph, KernelStatus, Limits, RowKind, Run, Want, Watch, every_op};

use crate::harness::{LIMITS, load, load_on, logits, options, tokens};
use crate::invariance::assert_same_bits;

/// Quantised weights and their activations are rounded to bf16.
const TOLERANCE: f32 = 0.03;

#[test]
#[ignore = "slow"]
fn tuned_cuda_kernels_stay_near_the_reference_and_keep_their_bits() {
    let graph = Shape { rich_dtype: DType::Q6_K, ..Shape::small(DType::Q4_K) }.graph(7).unwrap();
    for (chip, products) in [("sm90", &["matmul_wgmma", "matmul_mma"][..]), ("sm86", &["matmul_mma"])] {
        let mut loaded = load(chip, &graph);
        loaded.assert_untroubled();
        assert_eq!(loaded.kernels_of("matmul"), products);
        assert_eq!(loaded.kernels_of("attention"), ["attention_mma"]);
        loaded.assert_near_reference(&graph, 40, TOLERANCE);
        assert_same_bits(&mut loaded);
    }
}

#[test]
#[ignore = "slow"]
fn bands_give_the_bits_of_a_lone_row() {
    // The gate has slices of two lengths, and the head has empty ones and a norm.
    let matrix = |dtype, shape: [usize; 2]| seeded::tensor("matrix", dtype, &shape, 0.05, 1).unwrap();
    let mut graph = Graph::default();
    let x = graph.embed(matrix(DType::Q8_0, [1001, 2816])).unwrap();
    let x = graph.pick(x);
    let gated = graph.matmul(x, vec![matrix(DType::Q4_K, [512, 2816]); 2], Finish::Gate(Activation::Silu)).unwrap();
    let sum = graph.matmul(gated, vec![matrix(DType::Q6_K, [256, 512])], Finish::Keep).unwrap();
    let normed = graph.norm(sum, seeded::tensor("gain", DType::F32, &[256], 1.0, 2).unwrap(), 1e-5).unwrap();
    graph.matmul(normed, vec![matrix(DType::Q8_0, [1001, 256])], Finish::Keep).unwrap();

    let limits = Limits { prompt_rows: 1, generated_rows: 32, ..LIMITS };
    let mut loaded = load_on(assay_metal_sim::open_with_probe("sm90").unwrap(), &graph, limits).unwrap();
    loaded.assert_untroubled();
    let tokens = tokens(27, 1);
    let mut step = |tokens: &[u32]| {
        let run = Run::new(tokens, 0, &[0, 1], &[Want::Logits; 32][..tokens.len()]);
        loaded.probe.take();
        (logits(&mut *loaded.gpu, RowKind::Generated, &[run]).unwrap(), loaded.probe.take().dispatches)
    };
    let ((together, many), (alone, one)) = (step(&tokens), step(&tokens[26..]));
    assert!(together[26] == alone[0]);
    assert_eq!([many.get("matmul_mma_band"), one.get("matmul_mma_band")], [Some(&2), None]);
}

#[test]
#[ignore = "takes minutes"]
fn everything_that_other_families_add_keeps_its_bits() {
    let graph = every_op::graph(DType::Q4_K, 1).unwrap();
    for chip in ["sm90", "sm86"] {
        let mut loaded = load(chip, &graph);
        loaded.assert_untroubled();
        assert_same_bits(&mut loaded);
    }
}

#[test]
fn a_product_with_one_output_is_not_failed_for_a_sum_that_cancels() {
    let matrix = |rows| seeded::tensor("matrix", DType::Q4_K, &[rows, 256], 0.06, 1).unwrap();
    let mut graph = Graph::default();
    let x = graph.embed(matrix(1)).unwrap();
    let sum = graph.matmul(x, vec![matrix(1)], Finish::Keep).unwrap();
    graph.pick(sum);
    load("sm86", &graph).assert_untroubled();
}

fn check_everything(chip: &str) {
    let checks = assay_gpu::check(assay_metal_sim::open(chip).unwrap(), None, options(Watch::default())).unwrap();
    assert!(checks.iter().any(|check| check.name == "matmul_mma"));
    let failed: Vec<_> = checks.iter().filter(|check| check.status != KernelStatus::Passed).collect();
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
#[ignore = "takes minutes"]
fn everything_passes_its_check_on_sm90() {
    check_everything("sm90");
}

#[test]
#[ignore = "takes minutes"]
fn everything_passes_its_check_on_sm86() {
    check_everything("sm86");
}
