//! The gated delta rule, in chunks of rows. Each warp prepares one row of a chunk in shared memory, while the next
//! chunk loads, and then all take their columns of the state through the chunk in registers.
//!
//! A chunk is not solved as one triangular system, because a row's bits would then depend on where a prompt was cut.

use assay_graph::Delta;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use crate::activation::{sigmoid, softplus};
use crate::emit::{Kernel, expand};
use crate::math::{Floats, await_earlier, lane, release_next, warp, warp_sum};
use crate::table::{self, run};

/// Columns that a warp takes. Lane `4 * part + column` holds every eighth cell of its column.
const COLUMNS: usize = 4;

/// A slot of state holds each head's matrix column by column.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    pub spec: Delta,
    /// Warps in a group, and so rows in a chunk: at most 8. This changes no bit.
    pub warps: usize,
}

impl DeltaRule {
    pub fn groups(self, runs: usize) -> [usize; 3] {
        [self.spec.v_size.div_ceil(COLUMNS * self.warps), self.spec.v_heads, runs]
    }

    fn padded(self) -> usize {
        self.spec.k_size.next_multiple_of(32)
    }

    /// A prepared row is its key, its query and perhaps its decays. Then come the group's values, the decay of the
    /// whole head, the write strength, and the key times the query.
    fn values_at(self) -> usize {
        self.padded() * (2 + usize::from(self.spec.decay_per_channel))
    }

    fn row_floats(self) -> usize {
        self.values_at() + 36
    }
}

impl Kernel for DeltaRule {
    fn name(&self) -> &'static str {
        "delta_rule_chunks"
    }

    fn threads(&self) -> usize {
        self.warps * 32
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, delta_rule, [table, runs, qkv, gates, rates, state, out], [], *self);
    }
}

/// A row as it is loaded. A lane has numbers `lane`, `lane + 32` and so on of each part.
#[derive(CubeType)]
struct Loaded {
    key: Array<f32>,
    query: Array<f32>,
    decays: Array<f32>,
    /// A value, and the logit of the strength.
    rest: Array<f32>,
}

/// Which of all heads' decays is a lane's `j`th.
#[cube]
fn decay_index(#[comptime] j: usize, #[comptime] spec: Delta) -> usize {
    let head = CUBE_POS_Y as usize;
    if spec.decay_per_channel { head * spec.k_size + (lane() + 32 * j).min(comptime!(spec.k_size - 1)) } else { head }
}

#[cube]
fn load(qkv: &[f32], gates: &[f32], row: usize, to: &mut Loaded, #[comptime] kernel: DeltaRule) {
    let spec = comptime!(kernel.spec);
    let head = CUBE_POS_Y as usize;
    let key_head = if spec.tiled { head % spec.k_heads } else { head / comptime!(spec.v_heads / spec.k_heads) };
    let (start, logits) = (row * comptime!(spec.qkv_width()), row * comptime!(spec.decays() + spec.v_heads));
    #[unroll]
    for j in 0..to.key.len() {
        let at = start + key_head * spec.k_size + (lane() + 32 * j).min(comptime!(spec.k_size - 1));
        to.query[j] = qkv[at];
        to.key[j] = qkv[at + comptime!(spec.k_heads * spec.k_size)];
    }
    #[unroll]
    for j in 0..to.decays.len() {
        to.decays[j] = gates[logits + decay_index(j, spec)];
    }
    let column = (CUBE_POS_X as usize * comptime!(COLUMNS * kernel.warps) + lane()).min(comptime!(spec.v_size - 1));
    to.rest[0] = qkv[start + comptime!(spec.v_start()) + head * spec.v_size + column];
    to.rest[1] = gates[logits + comptime!(spec.decays()) + head];
}

/// A head, scaled to length 1 and padded with zeros.
#[cube]
fn unit_head(head: &Array<f32>, #[comptime] size: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(head.len());
    let mut squares = 0f32;
    #[unroll]
    for j in 0..head.len() {
        values[j] = select(lane() + 32 * j < size, head[j], 0.0);
        squares = fma(values[j], values[j], squares);
    }
    let factor = (warp_sum::<f32>(squares) + comptime!(Delta::EPS)).inverse_sqrt();
    #[unroll]
    for j in 0..head.len() {
        values[j] *= factor;
    }
    values
}

#[cube]
fn decay(logit: f32, rate: f32, #[comptime] spec: Delta) -> f32 {
    if comptime!(spec.floor.is_some()) {
        (comptime!(spec.floor.unwrap_or(0.0)) * sigmoid(-rate * logit)).exp()
    } else {
        (rate * softplus(logit)).exp()
    }
}

/// A warp writes its row of the chunk. `rates` holds a rate and a bias for each of the lane's decays.
#[cube]
fn prepare(row: &Loaded, rates: &Array<f32>, chunk: &mut [f32], #[comptime] kernel: DeltaRule) {
    let spec = comptime!(kernel.spec);
    let padded = comptime!(kernel.padded());
    let (key, query) = (unit_head(&row.key, spec.k_size), unit_head(&row.query, spec.k_size));
    let start = warp() * comptime!(kernel.row_floats());
    let values = start + comptime!(kernel.values_at());
    // What meets a lane's cells lies together, four at a time.
    let at = start + lane() % 8 * 4 + lane() / 8;
    let mut overlap = 0f32;
    #[unroll]
    for j in 0..key.len() {
        chunk[at + 32 * j] = key[j];
        chunk[at + padded + 32 * j] = query[j];
        overlap = fma(key[j], query[j], overlap);
    }
    overlap = warp_sum::<f32>(overlap);
    #[unroll]
    for j in 0..row.decays.len() {
        let own = decay(row.decays[j] + rates[2 * j + 1], rates[2 * j], spec);
        if spec.decay_per_channel {
            chunk[at + 2 * padded + 32 * j] = own;
        } else if lane() == 0 {
            chunk[values + 32] = own;
        }
    }
    chunk[values + lane()] = row.rest[0];
    if lane() == 0 {
        chunk[values + 33] = sigmoid(row.rest[1]);
        chunk[values + 34] = overlap;
    }
}

/// The sum over the lanes of a column.
#[cube]
fn column_sum(four: Floats) -> f32 {
    let mut sum = (four.extract(0usize) + four.extract(1usize)) + (four.extract(2usize) + four.extract(3usize));
    #[unroll]
    for step in 0..3u32 {
        sum += plane_shuffle_xor(sum, comptime!(4u32 << step));
    }
    sum
}

/// Takes a column through row `row` of the chunk, and returns its output. The query meets the state before the
/// write, so that the two sums do not wait for each other.
#[cube]
fn advance(cells: &mut Array<Floats>, chunk: &[f32], row: usize, #[comptime] kernel: DeltaRule) -> f32 {
    let fours = chunk.as_vectorized().with_vector_size::<Const<4>>();
    let at = row * comptime!(kernel.row_floats() / 4) + lane() / COLUMNS;
    let values = row * comptime!(kernel.row_floats()) + comptime!(kernel.values_at());
    let part = comptime!(kernel.padded() / 4);
    let mut keys = Array::<Floats>::new(cells.len());
    let mut recalled = Floats::new(0.0);
    let mut answer = Floats::new(0.0);
    #[unroll]
    for j in 0..cells.len() {
        keys[j] = fours[at + 8 * j];
        cells[j] *= if comptime!(kernel.spec.decay_per_channel) {
            fours[at + 2 * part + 8 * j]
        } else {
            Floats::new(chunk[values + 32])
        };
        recalled = fma(cells[j], keys[j], recalled);
        answer = fma(cells[j], fours[at + part + 8 * j], answer);
    }
    let change = chunk[values + 33] * (chunk[values + warp() * COLUMNS + lane() % COLUMNS] - column_sum(recalled));
    #[unroll]
    for j in 0..cells.len() {
        cells[j] = fma(keys[j], Floats::new(change), cells[j]);
    }
    fma(change, chunk[values + 34], column_sum(answer)) * comptime!((kernel.spec.k_size as f32).powf(-0.5))
}

#[cube]
fn delta_rule(
    table: &[u32],
    runs: &[u32],
    qkv: &[f32],
    gates: &[f32],
    rates: &[f32],
    state: &mut [f32],
    out: &mut [f32],
    #[comptime] kernel: DeltaRule,
) {
    release_next();
    let spec = comptime!(kernel.spec);
    let owned = comptime!(kernel.padded() / 32);
    let decays = comptime!(if spec.decay_per_channel { owned } else { 1 });
    let run = run(runs, CUBE_POS_Z as usize);
    let column = (CUBE_POS_X as usize * kernel.warps + warp()) * COLUMNS + lane() % COLUMNS;
    let (own, inside) = (CUBE_POS_Y as usize * spec.v_size + column, column < spec.v_size);
    let width = comptime!(spec.v_heads * spec.v_size);
    let carried = run.len > 0 && inside && table::position(table, run.first) > 0;

    let mut cells = Array::<Floats>::new(owned);
    #[unroll]
    for j in 0..owned {
        let mut four = Floats::new(0.0);
        #[unroll]
        for e in 0..4usize {
            let i = 32 * j + 8 * e + lane() / COLUMNS;
            if carried && i < spec.k_size {
                four.insert(e, state[(run.from * width + own) * spec.k_size + i]);
            }
        }
        cells[j] = four;
    }
    let mut own_rates = Array::<f32>::new(comptime!(2 * decays));
    #[unroll]
    for j in 0..comptime!(2 * decays) {
        own_rates[j] = rates[comptime!(j % 2 * spec.decays()) + decay_index(comptime!(j / 2), spec)];
    }
    await_earlier();
    if run.len == 0 {
        terminate!();
    }

    let mut chunk = Shared::<[f32]>::new_aligned_slice(comptime!(kernel.warps * kernel.row_floats()), 16usize);
    let mut loaded = Loaded {
        key: Array::new(owned),
        query: Array::new(owned),
        decays: Array::new(decays),
        rest: Array::new(2usize),
    };
    let end = run.first + run.len;
    load(qkv, gates, (run.first + warp()).min(end - 1), &mut loaded, kernel);
    for top in range_stepped(run.first, end, kernel.warps) {
        if top + warp() < end {
            prepare(&loaded, &own_rates, &mut chunk, kernel);
        }
        sync_cube();
        load(qkv, gates, (top + kernel.warps + warp()).min(end - 1), &mut loaded, kernel);
        for row in 0..(end - top).min(kernel.warps) {
            let answer = advance(&mut cells, &chunk, row, kernel);
            if lane() < COLUMNS && inside {
                out[(top + row) * width + own] = answer;
            }
        }
        sync_cube();
    }
    #[unroll]
    for cell in 0..comptime!(4 * owned) {
        let i = 8 * cell + lane() / COLUMNS;
        if inside && i < spec.k_size {
            state[(run.to * width + own) * spec.k_size + i] = cells[comptime!(cell / 4)].extract(comptime!(cell % 4));
        }
    }
}
