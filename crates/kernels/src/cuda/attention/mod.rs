//! Attention on matrix units. Warps share it out by rows for a prompt, and by positions for generated rows.

mod flash;
mod generated;
mod prompt;

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::operand::{Operand, half_at};
use super::ptx;
use crate::cache::Heads;

pub use generated::GeneratedAttention;
pub use prompt::PromptAttention;

/// The softmax's total, with the head's sink if there are any.
#[cube]
fn with_sink(sinks: &[f32], head: usize, top: f32, total: f32, #[comptime] has_sinks: bool) -> f32 {
    if has_sinks { total + ptx::exp2(fma(sinks[head], comptime!(std::f32::consts::LOG2_E), -top)) } else { total }
}

#[cube]
fn write(
    out: &mut [f32],
    next: &mut [u16],
    row: usize,
    head: usize,
    i: usize,
    value: f32,
    #[comptime] spec: Heads,
    #[comptime] feeds: Option<Operand>,
) {
    if comptime!(spec.v_size == spec.v_padded()) || i < spec.v_size {
        if comptime!(feeds.is_some()) {
            next[half_at(row, head * spec.v_size + i, comptime!(feeds.unwrap()))] = ptx::pack(value, 0.0, true) as u16;
        } else {
            out[(row * spec.heads + head) * spec.v_size + i] = value;
        }
    }
}
