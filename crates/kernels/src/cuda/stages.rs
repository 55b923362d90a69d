//! A group's queue of activations on their way into shared memory, by the copy engine. Every warp reads every stage.
//!
//! A stage has a barrier for its copies, and then a count of the warps that are done with it.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::ptx;
use crate::math::{lane, thread};

pub const BARRIER_BYTES: usize = 16;

#[cube]
pub fn barrier(barriers: u32, turn: usize, #[comptime] stages: usize) -> u32 {
    barriers + (turn % stages * BARRIER_BYTES) as u32
}

/// The whole group calls this.
#[cube]
pub fn open(barriers: u32, #[comptime] stages: usize) {
    if thread() < stages {
        let own = barrier(barriers, thread(), stages);
        ptx::barrier_init(own);
        ptx::share_word(own + 8, 0u32);
        ptx::publish_barriers();
    }
    sync_cube();
}

#[cube]
pub fn take(barriers: u32, turn: usize, #[comptime] stages: usize) {
    ptx::barrier_wait(barrier(barriers, turn, stages), turn / stages);
    sync_plane();
}

/// Whether this thread is to refill a turn's stage. The last warp to leave it does, so no warp waits for another.
#[cube]
pub fn leave(barriers: u32, turn: usize, #[comptime] stages: usize, #[comptime] warps: usize) -> bool {
    let mut last = false;
    if lane() == 0 {
        last = ptx::arrive_last::<u32>(barrier(barriers, turn, stages) + 8, comptime!(warps as u32), "shared");
    }
    last
}
