//! Holds what a stage wrote against the reference. Large outputs are sampled; all are scanned for poison.

use assay_graph::reference::{self, Cache, Reference, relative_error};
use assay_graph::{CacheType, Error, Finish, HostOps, KernelStatus, Op, Result, Step, Want};

use super::{Verdict, forms};
use crate::machine::Machine;
use crate::place::{Arg, Place};
use crate::sample;
use crate::site::{SAMPLE, Site, Stage};
use crate::workspace::Workspace;

const ROWS: usize = 16;
const COLUMNS: usize = 96;
/// A product with fewer outputs may have a row that all but cancels, beside which honest rounding looks huge. Its error
/// is held against the usual length of such a row.
const FEW_COLUMNS: usize = 32;
const HEADS: usize = 6;
/// Rows of a node whose every row takes the reference through whole matrices.
const COSTLY_ROWS: usize = 3;
/// What an 8-bit cache may add to the error of a head: half a step of 64 in each value, and in each key, where the
/// softmax magnifies it.
const BYTE_CACHE_ERROR: f32 = 0.04;

/// What the reference keeps from the earlier steps of one node.
#[derive(Default)]
pub struct Past {
    cache: Cache,
    reference: Option<Reference>,
}

/// `wanted` of `count` indexes: both ends, and the rest spread at random.
fn spread(count: usize, wanted: usize) -> Vec<usize> {
    if count <= wanted {
        return (0..count).collect();
    }
    let mut rng = fastrand::Rng::with_seed(count as u64);
    let inner = (0..wanted - 2).map(|i| rng.usize(i * count / (wanted - 2)..(i + 1) * count / (wanted - 2)));
    [0, count - 1].into_iter().chain(inner).collect()
}

fn take(values: &[f32], width: usize, rows: &[usize]) -> Vec<f32> {
    rows.iter().flat_map(|row| &values[row * width..][..width]).copied().collect()
}

fn length(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

fn worst_row(found: &[f32], expected: &[f32], width: usize) -> f32 {
    found
        .chunks(width)
        .zip(expected.chunks(width))
        .map(|(found, expected)| relative_error(found, expected))
        .fold(0.0, f32::max)
}

/// The reference for some columns of some rows of a product, row by row.
fn product_samples(site: &Site, inputs: &[Vec<f32>], rows: &[usize], columns: &[usize]) -> Vec<f32> {
    let Op::MatMul { weights, finish, .. } = &site.node().op else { unreachable!("only products have columns") };
    let taken: Vec<_> = inputs.iter().map(|input| take(input, input.len() / site.rows(), rows)).collect();
    let taken: Vec<_> = taken.iter().map(Vec::as_slice).collect();
    let by_column: Vec<_> =
        columns.iter().map(|&column| reference::matmul_column(weights, *finish, &taken, column)).collect();
    (0..rows.len()).flat_map(|row| by_column.iter().map(move |column| column[row])).collect()
}

fn whole_reference(site: &Site, step: &Step, inputs: &[Vec<f32>], past: &mut Past) -> Result<Vec<f32>> {
    let mut expected = vec![0.0; site.rows() * site.node().width];
    let inputs: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
    let reference = past.reference.get_or_insert_with(|| Reference::new(site.graph().clone()));
    reference.run(site.value, step, &inputs, &mut expected)?;
    Ok(expected)
}

/// The reference for some rows of a node that is row-local, and no ordinary product.
fn row_samples(site: &Site, inputs: &[Vec<f32>], rows: &[usize]) -> Vec<f32> {
    let (op, width) = (&site.node().op, site.node().width);
    let (table, mut expected) = (reference::table(op), vec![0.0; rows.len() * width]);
    for (&row, out) in rows.iter().zip(expected.chunks_mut(width)) {
        let inputs: Vec<_> =
            inputs.iter().filter_map(|input| input.chunks(input.len() / site.rows()).nth(row)).collect();
        reference::row(op, &table, &inputs, out);
    }
    expected
}

/// The worst error of a row. The step joins `past`.
fn error(site: &Site, step: &Step, inputs: &[Vec<f32>], found: &[f32], past: &mut Past) -> Result<f32> {
    let (width, rows) = (site.node().width, spread(site.rows(), ROWS));
    match &site.node().op {
        Op::MatMul { weights, finish: Finish::Keep, .. } if width < FEW_COLUMNS => {
            let expected = product_samples(site, inputs, &rows, &Vec::from_iter(0..width));
            let cols = weights[0].cols();
            let gain = length(weights.iter().flat_map(|weight| weight.to_f32())) / (cols as f64).sqrt();
            let error = |(&row, expected): (&usize, &[f32])| {
                let usual = gain * length(inputs[0][row * cols..][..cols].iter().copied());
                let off = length(found[row * width..].iter().zip(expected).map(|(found, expected)| found - expected));
                (off / length(expected.iter().copied()).max(usual).max(f64::MIN_POSITIVE)) as f32
            };
            Ok(rows.iter().zip(expected.chunks(width)).map(error).fold(0.0, f32::max))
        }
        Op::MatMul { .. } => {
            let columns = spread(width, COLUMNS);
            let found: Vec<_> =
                rows.iter().flat_map(|row| columns.iter().map(move |column| found[row * width + column])).collect();
            Ok(worst_row(&found, &product_samples(site, inputs, &rows, &columns), columns.len()))
        }
        op @ (Op::Attention { spec, .. } | Op::SinkAttention { spec, .. }) => {
            let sinks = reference::table(op);
            reference::remember(spec, step, &inputs[0], &mut past.cache);
            let cache = &past.cache;
            let (all, mut expected, mut worst) =
                (step.rows_for(spec).collect::<Vec<_>>(), vec![0.0; spec.v_size], 0f32);
            for (turn, &index) in rows.iter().enumerate() {
                let (row, qkv) = (all[index], &inputs[0][index * spec.qkv_width()..]);
                for head in
                    spread(spec.heads, HEADS * ROWS / rows.len()).into_iter().map(|head| (head + turn) % spec.heads)
                {
                    reference::attend(
                        spec,
                        qkv,
                        head,
                        row.position,
                        |position| &cache[&row.slot(position)],
                        sinks.get(head).copied(),
                        &mut expected,
                    );
                    worst = worst
                        .max(relative_error(&found[index * width + head * spec.v_size..][..spec.v_size], &expected));
                }
            }
            Ok(worst)
        }
        Op::Experts { .. } | Op::HeadMatMul { .. } => {
            let rows = spread(site.rows(), COSTLY_ROWS);
            Ok(worst_row(&take(found, width, &rows), &row_samples(site, inputs, &rows), width))
        }
        // A choice is right or wrong, and the ids' size must not hide an error in the shares.
        Op::Router { .. } => Ok(worst_row(found, &whole_reference(site, step, inputs, past)?, 1)),
        Op::Indexer { .. } => Ok(f32::from(found != whole_reference(site, step, inputs, past)?)),
        op => {
            let part = op.attention().map_or(width, |spec| spec.v_size);
            Ok(worst_row(found, &whole_reference(site, step, inputs, past)?, part))
        }
    }
}

/// Why a stage's output is not finite, if it is not. It is an error if the reference's is not either.
pub fn non_finite(site: &Site, step: &Step, inputs: &[Vec<f32>], found: &[f32]) -> Result<Option<String>> {
    if assay_graph::all_finite(found) {
        return Ok(None);
    }
    let at = found.iter().position(|value| !value.is_finite()).unwrap_or(0);
    let (row, column) = (at / site.node().width, at % site.node().width);
    let expected = match site.node().op {
        Op::MatMul { .. } => product_samples(site, inputs, &[row], &[column])[0],
        Op::Embed { .. } => whole_reference(site, step, inputs, &mut Past::default())?[at],
        ref op if op.is_row_local() => row_samples(site, inputs, &[row])[column],
        _ => 0.0,
    };
    if !expected.is_finite() {
        return Err(Error::NonFinite(site.describe()));
    }
    let what =
        if found[at].to_bits() >> 16 == 0xffff { "was left unwritten".into() } else { format!("is {}", found[at]) };
    Ok(Some(format!("value {column} of row {row} {what}")))
}

/// The error of the logits' masses, or infinity if a draw differs from the host's.
fn sample_error(machine: &mut Machine, workspace: &Workspace, site: &Site, step: &Step, logits: &[f32]) -> Result<f32> {
    let vocabulary = site.node().width;
    let words = sample::words(vocabulary);
    let summaries: Vec<u32> = workspace.read(machine, Arg { place: Place::Summary, bytes: site.rows() * words * 4 })?;
    let error = |((want, summary), logits): ((Want, &[u32]), &[f32])| {
        let Want::Token(draw) = want else { return Some(0.0) };
        let digest = sample::digest(summary, draw)?;
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let mass: f64 = logits.iter().map(|logit| f64::from(((logit - top) * draw.coldness()).exp())).sum();
        let known = |logit: &&f32| **logit > digest.bound || **logit == top;
        let complete = logits.iter().filter(known).count() == digest.best.len() || digest.bound == top;
        let real = digest.best.iter().all(|&(logit, token)| logits.get(token as usize) == Some(&logit));
        let error = (digest.mass / mass - 1.0).abs() as f32;
        (complete && real && draw.from_digest(digest).is_none_or(|token| token == draw.from(logits))).then_some(error)
    };
    let rows = step.wants().zip(summaries.chunks(words)).zip(logits.chunks(vocabulary));
    Ok(rows.map(|row| error(row).unwrap_or(f32::INFINITY)).fold(0.0, f32::max))
}

/// Judges a stage that has just run on `inputs`.
pub fn judge(
    machine: &mut Machine,
    workspace: &Workspace,
    stage: &Stage,
    step: &Step,
    inputs: &[Vec<f32>],
    past: &mut Past,
) -> Result<Verdict> {
    let site = &stage.site;
    let error = if site.op == SAMPLE {
        sample_error(machine, workspace, site, step, &inputs[0])?
    } else {
        let found = forms::read_output(machine, workspace, site)?;
        if let Some(reason) = non_finite(site, step, inputs, &found)? {
            return Ok(Verdict::failed(stage, reason));
        }
        error(site, step, inputs, &found, past)?.max(feed_error(machine, workspace, site, step, found)?)
    };
    let coarse = site.op != SAMPLE && site.node().op.attention().is_some_and(|spec| spec.cache == CacheType::Bits8);
    let tolerance = stage.method.map_or(0.0, |method| method.tolerance(site)) + f32::from(coarse) * BYTE_CACHE_ERROR;
    let reason = (error > tolerance)
        .then(|| format!("a row is off by {error:.2e} of its length, where {tolerance:.1e} is allowed"));
    Ok(Verdict::new(
        stage,
        if reason.is_some() { KernelStatus::Failed } else { KernelStatus::Passed },
        Some(error),
        reason,
    ))
}

/// The error of an operand that was written beside the plain rows `sums`.
fn feed_error(machine: &mut Machine, workspace: &Workspace, site: &Site, step: &Step, sums: Vec<f32>) -> Result<f32> {
    let Some(feed) = site.feeds.filter(|feed| feed.plain) else { return Ok(0.0) };
    let mut expected = sums;
    if let Some(norm) = feed.norm {
        let norm = Site::new(site.planner, site.limits, site.shape, norm);
        expected = whole_reference(&norm, step, &[expected], &mut Past::default())?;
        if !assay_graph::all_finite(&expected) {
            return Err(Error::NonFinite(norm.describe()));
        }
    }
    Ok(worst_row(&forms::read_feed(machine, workspace, feed, site.rows())?, &expected, site.node().width))
}
