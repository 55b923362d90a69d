//! The plain definition of each op: one thread, no tricks, sums in f64. Every other kernel is held against it.

mod recurrent;
mod rows;
mod sparse;

use std::collections::HashMap;

use assay_formats::Tensor;

pub use self::rows::{activate, row, table};
use crate::{Attention, Error, Finish, Graph, HostOps, Op, Result, Step, Value};

/// The keys and values of one attention node: for each slot, the rotated key heads and then the value heads.
pub type Cache = HashMap<usize, Vec<f32>>;

pub struct Reference {
    graph: Graph,
    caches: HashMap<Value, Cache>,
    /// Recurrent state, by node and slot.
    states: HashMap<(Value, usize), Vec<f32>>,
}

impl Reference {
    pub fn new(graph: Graph) -> Self {
        Self { graph, caches: HashMap::new(), states: HashMap::new() }
    }
}

impl HostOps for Reference {
    fn device(&self) -> String {
        "reference".into()
    }

    fn kernel(&self, _: Value) -> String {
        "reference".into()
    }

    fn run(&mut self, value: Value, step: &Step, inputs: &[&[f32]], out: &mut [f32]) -> Result<()> {
        let node = self.graph.node(value);
        let width = node.width;
        let widths: Vec<usize> = node.op.inputs().iter().map(|&input| self.graph.node(input).width).collect();
        let rows_at = |index: usize| -> Vec<&[f32]> {
            inputs.iter().zip(&widths).map(|(input, &width)| &input[index * width..][..width]).collect()
        };
        match &node.op {
            Op::Embed { table } => {
                step.rows().zip(out.chunks_mut(width)).for_each(|(row, out)| table.row_to_f32(row.token as usize, out));
            }
            Op::Input { .. } => out.iter_mut().zip(step.input()).for_each(|(out, given)| *out = given),
            Op::Norm { weight, eps, .. } => {
                let weight = weight.to_f32();
                inputs[0].chunks(width).zip(out.chunks_mut(width)).for_each(|(x, out)| norm(x, &weight, *eps, out));
            }
            Op::MatMul { weights, finish, .. } => {
                for column in 0..width {
                    let results = matmul_column(weights, *finish, inputs, column);
                    out[column..].iter_mut().step_by(width).zip(results).for_each(|(slot, result)| *slot = result);
                }
            }
            Op::Attention { spec, .. } | Op::SinkAttention { spec, .. } | Op::SparseAttention { spec, .. } => {
                let cache = self.caches.entry(value).or_default();
                remember(spec, step, inputs[0], cache);
                let sinks = node.op.weights().first().map(Tensor::to_f32);
                for (index, (row, out)) in step.rows_for(spec).zip(out.chunks_mut(width)).enumerate() {
                    let inputs = rows_at(index);
                    let positions = match node.op {
                        Op::SparseAttention { pool, .. } => sparse::visible(inputs[1], pool, row.position),
                        _ => (spec.first_visible(row.position)..=row.position).collect(),
                    };
                    let seen: Vec<_> = positions.iter().map(|&position| &cache[&row.slot(position)]).collect();
                    for (head, out) in out.chunks_mut(spec.v_size).enumerate() {
                        let sink = sinks.as_ref().map(|sinks| sinks[head]);
                        attend_to(spec, inputs[0], (head, row.position), &seen, sink, out);
                    }
                }
            }
            Op::Indexer { table, spec, .. } => {
                sparse::index(spec, &table.to_f32(), step, inputs[0], self.caches.entry(value).or_default(), out);
            }
            Op::Conv { weight: table, .. } | Op::DeltaRule { table, .. } => {
                let (table, mut outs) = (table.to_f32(), out.chunks_mut(width).enumerate());
                for run in step.runs {
                    let before = self.states.get(&(value, run.state.from)).filter(|_| run.start > 0);
                    let mut state = before.cloned().unwrap_or_else(|| vec![0.0; node.op.state_floats()]);
                    for (index, out) in outs.by_ref().take(run.tokens.len()) {
                        match &node.op {
                            Op::DeltaRule { spec, .. } => {
                                recurrent::delta(spec, &table, &rows_at(index), &mut state, out)
                            }
                            _ => recurrent::conv(&table, rows_at(index)[0], &mut state, out),
                        }
                    }
                    self.states.insert((value, run.state.to), state);
                }
            }
            Op::Pick { .. } => {
                let wanted = step.rows().zip(inputs[0].chunks(width)).filter(|(row, _)| row.want.is_some());
                wanted.zip(out.chunks_mut(width)).for_each(|((_, x), out)| out.copy_from_slice(x));
            }
            Op::Exchange { .. } => {
                return Err(Error::Device("a share of a model cannot run without the others".into()));
            }
            op => {
                let table = table(op);
                out.chunks_mut(width).enumerate().for_each(|(index, out)| row(op, &table, &rows_at(index), out));
            }
        }
        Ok(())
    }

    fn bandwidth(&mut self) -> Result<f64> {
        Err(Error::Device("the reference does not measure bandwidth".into()))
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softmax(mut scores: Vec<f64>) -> Vec<f64> {
    let top = scores.iter().copied().fold(f64::MIN, f64::max);
    scores.iter_mut().for_each(|score| *score = (*score - top).exp());
    let total: f64 = scores.iter().sum();
    scores.iter_mut().for_each(|share| *share /= total);
    scores
}

/// The indexes of the `count` highest scores, in rising order. The lower index wins a tie.
fn best(scores: &[f64], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    // Adding 0 makes -0 and 0 tie.
    order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    order.truncate(count);
    order.sort_unstable();
    order
}

pub fn norm(x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let size = (dot(x, x) / x.len() as f64 + f64::from(eps)).sqrt();
    for ((out, &x), &weight) in out.iter_mut().zip(x).zip(weight) {
        *out = (f64::from(x) / size * f64::from(weight)) as f32;
    }
}

/// One column of a product's output, for every row of `inputs`. Checks of large products sample columns.
pub fn matmul_column(weights: &[Tensor], finish: Finish, inputs: &[&[f32]], column: usize) -> Vec<f32> {
    let total: usize = weights.iter().map(Tensor::rows).sum();
    let product = |mut index: usize| {
        let mut part = 0;
        while index >= weights[part].rows() {
            index -= weights[part].rows();
            part += 1;
        }
        let mut weight = vec![0.0; weights[part].cols()];
        weights[part].row_to_f32(index, &mut weight);
        inputs[0].chunks(weight.len()).map(move |x| dot(x, &weight))
    };
    match finish {
        Finish::Keep => product(column).map(|sum| sum as f32).collect(),
        Finish::Add(_) => product(column)
            .zip(inputs[1].chunks(total))
            .map(|(sum, row)| (sum + f64::from(row[column])) as f32)
            .collect(),
        Finish::Gate(activation) => {
            let gated = |(gate, up): (f64, f64)| activate(activation, gate, up) as f32;
            product(column).zip(product(total / 2 + column)).map(gated).collect()
        }
    }
}

fn rotate(spec: &Attention, position: usize, head: &mut [f32]) {
    let Some(rope) = &spec.rope else { return };
    for pair in 0..rope.frequencies.len() {
        let ((i, j), (cos, sin)) = (rope.pair(pair), rope.turn(position, pair));
        (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin);
    }
}

/// Writes the keys and values of a step's rows to the cache.
pub fn remember(spec: &Attention, step: &Step, qkv: &[f32], cache: &mut Cache) {
    for (row, qkv) in step.rows_for(spec).zip(qkv.chunks(spec.qkv_width())) {
        let mut entry = qkv[spec.k_start()..].to_vec();
        entry.chunks_mut(spec.k_size).take(spec.kv_heads).for_each(|key| rotate(spec, row.position, key));
        cache.insert(row.slot(row.position), entry);
    }
}

/// One head of one row. `entry` gives what the cache holds for a position of the row's sequence.
pub fn attend<'a>(
    spec: &Attention,
    qkv: &[f32],
    head: usize,
    position: usize,
    entry: impl Fn(usize) -> &'a Vec<f32>,
    sink: Option<f32>,
    out: &mut [f32],
) {
    let seen: Vec<_> = (spec.first_visible(position)..=position).map(entry).collect();
    attend_to(spec, qkv, (head, position), &seen, sink, out);
}

fn attend_to(
    spec: &Attention,
    qkv: &[f32],
    (head, position): (usize, usize),
    seen: &[&Vec<f32>],
    sink: Option<f32>,
    out: &mut [f32],
) {
    let mut query = qkv[head * spec.k_size..][..spec.k_size].to_vec();
    rotate(spec, position, &mut query);
    let kv_head = head / spec.group();
    let (key_at, value_at) = (kv_head * spec.k_size, spec.kv_heads * spec.k_size + kv_head * spec.v_size);
    let scores = seen.iter().map(|entry| dot(&query, &entry[key_at..]) * f64::from(spec.scale));
    let shares = softmax(scores.chain(sink.map(f64::from)).collect());
    for (i, out) in out.iter_mut().enumerate() {
        let sum: f64 = seen.iter().zip(&shares).map(|(entry, share)| share * f64::from(entry[value_at + i])).sum();
        *out = sum as f32;
    }
}

/// The length of the error over the length of `expected`; infinite if `found` is not finite.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let error: f64 = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    let ratio = (error / dot(expected, expected).max(f64::MIN_POSITIVE)).sqrt() as f32;
    if ratio.is_nan() { f32::INFINITY } else { ratio }
}
