//! A seeded graph with each op that a Llama does not need, for checking kernels where there is no model.

use assay_formats::{DType, Tensor, seeded};

use crate::seeded::attention;
use crate::{
    Activation, Clamp, Delta, Experts, Finish, Graph, Indexer, Op, Pairing, Result, Routing, Scoring, Sinkhorn, Value,
};

const WIDTH: usize = 256;
const VOCABULARY: usize = 331;
const STREAMS: usize = 4;

struct Builder {
    graph: Graph,
    dtype: DType,
    rng: fastrand::Rng,
}

/// Most of its matrices have the type `dtype`. The indexer starts to drop positions after the eleventh.
pub fn graph(dtype: DType, seed: u64) -> Result<Graph> {
    let mut b = Builder { graph: Graph::default(), dtype, rng: fastrand::Rng::with_seed(seed) };
    let table = b.matrix(VOCABULARY, WIDTH)?;
    let x = b.graph.embed(table)?;
    let mut x = b.graph.add(Op::Affine { x, scale: 16.0, bias: None })?;

    let qwen =
        Delta { k_heads: 2, v_heads: 4, k_size: 32, v_size: 64, tiled: true, decay_per_channel: false, floor: None };
    x = b.delta(x, qwen, Activation::Silu)?;
    let kda = Delta {
        k_size: 128,
        v_size: 128,
        v_heads: 2,
        tiled: false,
        decay_per_channel: true,
        floor: Some(-5.0),
        ..qwen
    };
    x = b.delta(x, kda, Activation::Sigmoid)?;
    x = b.attentions(x)?;

    let softmax = Routing { used: 3, scoring: Scoring::Softmax, groups: 1, kept_groups: 1, renormalize: true };
    x = b.experts(x, softmax, Activation::ClampedSwish(Clamp::new(1.5)))?;
    x = b.experts(x, Routing { scoring: Scoring::Sigmoid, groups: 3, kept_groups: 2, ..softmax }, Activation::Silu)?;

    let mut streams = b.graph.gather(&[x], (0..STREAMS * WIDTH).map(|column| column % WIDTH))?;
    for activation in [Activation::Gelu, Activation::ClampedSilu(Clamp::new(1.5))] {
        streams = b.hyper_connection(streams, activation)?;
    }
    let picked = b.graph.pick(streams);
    let logits = b.project(picked, VOCABULARY, Finish::Keep)?;
    b.graph.add(Op::Softcap { x: logits, cap: 30.0 })?;
    Ok(b.graph)
}

impl Builder {
    fn matrix(&mut self, rows: usize, cols: usize) -> Result<Tensor> {
        Ok(seeded::tensor("matrix", self.dtype, &[rows, cols], (cols as f32).powf(-0.5), self.rng.u64(..))?)
    }

    /// Rows of values within 0.5 of the given means, which repeat.
    fn table(&mut self, shape: &[usize], means: &[f32]) -> Result<Tensor> {
        let cols = shape[shape.len() - 1];
        let value = |index: usize| means[index / cols % means.len()] + self.rng.f32() - 0.5;
        Ok(seeded::from_f32("table", shape, &(0..shape.iter().product()).map(value).collect::<Vec<_>>())?)
    }

    fn project(&mut self, x: Value, rows: usize, finish: Finish) -> Result<Value> {
        let weight = self.matrix(rows, self.graph.node(x).width)?;
        self.graph.matmul(x, vec![weight], finish)
    }

    fn delta(&mut self, x: Value, spec: Delta, activation: Activation) -> Result<Value> {
        let (qkv, weight) =
            (self.project(x, spec.qkv_width(), Finish::Keep)?, self.table(&[spec.qkv_width(), 4], &[0.0])?);
        let qkv = self.graph.add(Op::Conv { x: qkv, weight })?;
        let low = if spec.decay_per_channel { self.project(x, WIDTH, Finish::Keep)? } else { x };
        let gates = self.project(low, spec.decays() + spec.v_heads, Finish::Keep)?;
        let table = self.table(&[2, spec.decays()], &[-1.0, -2.0])?;
        let mixed = self.graph.add(Op::DeltaRule { qkv, gates, table, spec })?;
        let weight = self.table(&[spec.v_heads, spec.v_size], &[1.0])?;
        let normed = self.graph.add(Op::HeadNorm { x: mixed, weight, eps: 1e-6 })?;
        let gate = self.project(x, if spec.tiled { WIDTH } else { 1 }, Finish::Keep)?;
        let gated = self.graph.add(Op::Gate { gate, x: normed, activation })?;
        self.project(gated, WIDTH, Finish::Add(x))
    }

    fn attentions(&mut self, x: Value) -> Result<Value> {
        let spec = attention(4, 2, 64, 64, Pairing::Halves);
        let (qkv, bias) = (self.project(x, spec.qkv_width(), Finish::Keep)?, self.table(&[spec.qkv_width()], &[0.0])?);
        let qkv = self.graph.add(Op::Affine { x: qkv, scale: 1.0, bias: Some(bias) })?;
        let weight = self.table(&[6, 64], &[1.0])?;
        let qkv = self.graph.add(Op::HeadNorm { x: qkv, weight, eps: 1e-6 })?;
        let (sinks, windowed) = (self.table(&[4], &[1.0])?, crate::Attention { window: Some(9), ..spec.clone() });
        let near = self.graph.add(Op::SinkAttention { qkv, spec: windowed, sinks })?;

        let indexer = Indexer { heads: 12, size: 32, pool: 4, chosen: 2 };
        let (input, table) =
            (self.project(x, indexer.key_start() + 64, Finish::Keep)?, self.table(&[6, 32], &[1.0, 0.0])?);
        let chosen = self.graph.add(Op::Indexer { x: input, table, spec: indexer })?;
        let far = self.graph.add(Op::SparseAttention { qkv, chosen, spec, pool: indexer.pool })?;

        let (both, weights) =
            (self.graph.join(&[near, far])?, vec![self.matrix(128, WIDTH)?, self.matrix(128, WIDTH)?]);
        let mixed = self.graph.add(Op::HeadMatMul { x: both, weights })?;
        self.graph.add(Op::Add { a: x, b: mixed })
    }

    fn experts(&mut self, residual: Value, spec: Routing, activation: Activation) -> Result<Value> {
        const COUNT: usize = 9;
        let weight = self.table(&[WIDTH], &[1.0])?;
        let x = self.graph.norm(residual, weight, 1e-6)?;
        let router = seeded::tensor("router", DType::F32, &[COUNT, WIDTH], 0.06, self.rng.u64(..))?;
        let (logits, table) =
            (self.graph.matmul(x, vec![router], Finish::Keep)?, self.table(&[2, COUNT], &[0.0, 1.0])?);
        let routes = self.graph.add(Op::Router { logits, table, spec })?;
        // As in gpt-oss, the experts with biases fill no tile, and are MXFP4 if they are quantised.
        let biased = matches!(activation, Activation::ClampedSwish(_));
        let dtype = if biased && self.dtype.is_quantized() { DType::MXFP4 } else { self.dtype };
        let hidden = if biased { 160 } else { WIDTH };
        let shapes = [[hidden, WIDTH], [hidden, WIDTH], [WIDTH, hidden]].repeat(COUNT).into_iter();
        let weights = shapes.map(|shape| seeded::tensor("expert", dtype, &shape, 0.06, self.rng.u64(..)));
        let mut weights = weights.collect::<std::io::Result<Vec<_>>>()?;
        if biased {
            weights.push(self.table(&[COUNT, 2 * hidden + WIDTH], &[0.0])?);
        }
        let mixed = self.graph.add(Op::Experts { x, routes, experts: Experts { weights, activation } })?;
        self.graph.add(Op::Add { a: residual, b: mixed })
    }

    fn hyper_connection(&mut self, streams: Value, activation: Activation) -> Result<Value> {
        const SIZE: usize = STREAMS * (STREAMS + 2);
        let (logits, table) = (self.project(streams, SIZE, Finish::Keep)?, self.table(&[2, SIZE], &[0.5, 0.0])?);
        let spec = Sinkhorn { streams: STREAMS, steps: 20, eps: 1e-6 };
        let coefficients = self.graph.add(Op::Sinkhorn { logits, table, spec })?;
        let x = self.graph.add(Op::Mix { streams, coefficients, block: None, count: STREAMS })?;
        let weight = self.table(&[WIDTH], &[1.0])?;
        let x = self.graph.norm(x, weight, 1e-6)?;
        let pair = vec![self.matrix(WIDTH, WIDTH)?, self.matrix(WIDTH, WIDTH)?];
        let block = Some(self.graph.matmul(x, pair, Finish::Gate(activation))?);
        self.graph.add(Op::Mix { streams, coefficients, block, count: STREAMS })
    }
}
