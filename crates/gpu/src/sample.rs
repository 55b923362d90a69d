//! Reads what the sampling kernel found in a row of logits.

use assay_graph::sample::{Digest, Draw};
use assay_kernels::portable::Summary;

const BEST: usize = Summary::BEST;

/// Words in the summary of one row.
pub fn words(vocabulary: usize) -> usize {
    Summary { vocabulary }.parts() * Summary::WORDS
}

/// None if a logit was not finite.
pub fn digest(summary: &[u32], draw: Draw) -> Option<Digest> {
    let (parts, coldness) = (summary.as_chunks::<{ Summary::WORDS }>().0, draw.coldness());
    let column = |word: usize| parts.iter().map(move |part| f32::from_bits(part[word]));
    let largest = |word: usize| column(word).fold(f32::NEG_INFINITY, f32::max);
    let top = largest(0);
    // A part that has more tokens has none above its last.
    let full = parts.iter().filter(|part| part[2 * BEST - 1] != u32::MAX);
    let mut bound = full.map(|part| f32::from_bits(part[BEST - 1])).fold(f32::NEG_INFINITY, f32::max);
    // The best tokens of so many parts fill the draw, so lower ones need not be ranked.
    let wanted = if draw.temperature > 0.0 { draw.top_k as usize } else { 1 };
    if (1..parts.len()).contains(&wanted) {
        bound = bound.max(*Vec::from_iter(column(0)).select_nth_unstable_by(wanted, |a, b| b.total_cmp(a)).1);
    }

    let (mut best, mut mass) = (Vec::with_capacity(parts.len()), 0.0);
    for part in parts {
        let tokens = (0..BEST).map(|rank| (f32::from_bits(part[rank]), part[BEST + rank]));
        best.extend(tokens.take_while(|&(logit, token)| token != u32::MAX && (logit > bound || logit == top)));
        mass += f64::from(f32::from_bits(part[2 * BEST]) * ((f32::from_bits(part[0]) - top) * coldness).exp());
    }
    let luckiest = largest(2 * BEST + 1);
    let lucky = parts
        .iter()
        .filter(|part| f32::from_bits(part[2 * BEST + 1]) == luckiest)
        .min_by_key(|part| part[2 * BEST + 2])?;
    let winner = (f32::from_bits(lucky[2 * BEST + 3]), lucky[2 * BEST + 2]);
    (mass.is_finite() && !best.is_empty()).then_some(Digest { best, bound, mass, winner })
}
