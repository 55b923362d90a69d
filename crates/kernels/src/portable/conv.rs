//! The causal convolution, which carries its last inputs from step to step.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::THREADS;
use crate::activation::sigmoid;
use crate::emit::{Kernel, expand};
use crate::math::{begin, thread};
use crate::table::{self, run};

/// A thread takes one channel. Rows that need no state have a group each. After those comes a group for each run,
/// which alone touches its state: it makes the run's first rows, and then the new state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    pub channels: usize,
    pub taps: usize,
}

impl Conv {
    pub fn groups(self, rows: usize, runs: usize) -> [usize; 3] {
        [self.channels.div_ceil(THREADS), rows + runs, 1]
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
fn convolve(window: &Array<f32>, weight: &[f32], channel: usize, #[comptime] taps: usize) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for tap in 0..taps {
        sum = fma(weight[channel * taps + tap], window[tap], sum);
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
    begin();
    let (row, channel) = (CUBE_POS_Y as usize, CUBE_POS_X as usize * THREADS + thread());
    let kept = comptime!(spec.taps - 1);
    let mut window = Array::<f32>::new(spec.taps);
    if channel >= spec.channels {
        terminate!();
    }
    if row < rows {
        if row >= table::run_start(table, row) + kept {
            #[unroll]
            for tap in 0..spec.taps {
                window[tap] = x[(row + tap - kept) * spec.channels + channel];
            }
            out[row * spec.channels + channel] = convolve(&window, weight, channel, spec.taps);
        }
    } else {
        let run = run(runs, row - rows);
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
                out[(run.first + i) * spec.channels + channel] = convolve(&window, weight, channel, spec.taps);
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
