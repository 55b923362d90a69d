//! The causal convolution, which carries its last inputs from step to step.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::THREADS;
use crate::activation::sigmoid;
use crate::emit::{Kernel, expand};
use crate::math::{await_earlier, release_next, thread};
use crate::table::{self, run};

/// Rows that a group takes.
const ROWS: usize = 8;

/// A thread takes one channel. The first groups make the rows that need no state. After those comes a group for each run,
/// which alone touches its state: it makes the run's first rows, and then the new state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    pub channels: usize,
    pub taps: usize,
}

impl Conv {
    pub fn groups(self, rows: usize, runs: usize) -> [usize; 3] {
        [self.channels.div_ceil(THREADS), rows.div_ceil(ROWS) + runs, 1]
    }
}

impl Kernel for Conv {
    fn name(&self) -> &'static str {
        "conv_rows"
    }

    fn expand(&self, builder: &mut KernelBuilder) {
        expand!(builder, conv, [table, runs, x, weight, state, out], [rows], *self);
    }
}

#[cube]
fn convolve(window: &Array<f32>, #[comptime] first: usize, weights: &Array<f32>) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for tap in 0..weights.len() {
        sum = fma(weights[tap], window[first + tap], sum);
    }
    sum * sigmoid(sum)
}

#[cube]
fn conv(
    table: &[u32],
    runs: &[u32],
    x: &[f32],
    weight: &[f32],
    state: &mut [f32],
    out: &mut [f32],
    rows: usize,
    #[comptime] spec: Conv,
) {
    release_next();
    let (top, channel) = (CUBE_POS_Y as usize * ROWS, CUBE_POS_X as usize * THREADS + thread());
    let kept = comptime!(spec.taps - 1);
    let mut weights = Array::<f32>::new(spec.taps);
    #[unroll]
    for tap in 0..spec.taps {
        weights[tap] = weight[channel.min(comptime!(spec.channels - 1)) * spec.taps + tap];
    }
    await_earlier();
    if channel >= spec.channels {
        terminate!();
    }
    if top < rows {
        let mut inputs = Array::<f32>::new(comptime!(kept + ROWS));
        #[unroll]
        for i in 0..comptime!(kept + ROWS) {
            inputs[i] = x[((top + i).max(kept) - kept).min(rows - 1) * spec.channels + channel];
        }
        #[unroll]
        for i in 0..ROWS {
            if top + i < rows && top + i >= table::run_start(table, (top + i).min(rows - 1)) + kept {
                out[(top + i) * spec.channels + channel] = convolve(&inputs, i, &weights);
            }
        }
    } else {
        let mut window = Array::<f32>::new(spec.taps);
        let run = run(runs, (top - rows) / ROWS);
        if run.len > 0 {
            let fresh = table::position(table, run.first) == 0;
            #[unroll]
            for tap in 0..kept {
                window[tap + 1] = select(fresh, 0.0, state[(run.from * kept + tap) * spec.channels + channel]);
            }
            for i in 0..run.len.min(kept) {
                #[unroll]
                for tap in 0..kept {
                    window[tap] = window[tap + 1];
                }
                window[kept] = x[(run.first + i) * spec.channels + channel];
                out[(run.first + i) * spec.channels + channel] = convolve(&window, 0usize, &weights);
            }
            #[unroll]
            for tap in 0..kept {
                let mut input = window[tap + 1];
                if run.len > kept {
                    input = x[(run.first + run.len + tap - kept) * spec.channels + channel];
                }
                state[(run.to * kept + tap) * spec.channels + channel] = input;
            }
        }
    }
}
