//! A warp's own queue of records on their way into shared memory. No other warp waits on it.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::packing::Part;
use super::ptx;
use crate::math::lane;

#[derive(Clone, Copy, Debug)]
pub struct RingShape {
    pub part: Part,
    pub cols: usize,
    pub slots: usize,
    /// Tiles that a slot holds one record of.
    pub tiles: usize,
    /// Whether the copy engine moves the records, and not the warp's lanes.
    pub bulk: bool,
    /// Whether no other group reads the same records.
    pub once: bool,
}

impl RingShape {
    pub fn records(self) -> usize {
        self.part.packing.records(self.cols)
    }

    pub fn record_bytes(self) -> usize {
        self.part.packing.bytes()
    }
}

#[derive(CubeType)]
pub struct Ring {
    pub weights: u64,
    pub slots: u32,
    pub barriers: u32,
    pub tile: usize,
    pub first_record: usize,
    /// Records that the warp reads.
    pub turns: usize,
}

#[cube]
fn source(ring: &Ring, turn: usize, #[comptime] tile: usize, #[comptime] shape: RingShape) -> u64 {
    let own = (ring.tile + tile).min(comptime!(shape.part.tiles - 1));
    let record = own * comptime!(shape.records()) + ring.first_record + turn;
    ring.weights + comptime!(shape.part.first_byte as u64) + record as u64 * comptime!(shape.record_bytes() as u64)
}

#[cube]
fn slot(ring: &Ring, turn: usize, #[comptime] shape: RingShape) -> u32 {
    ring.slots + (turn % shape.slots * comptime!(shape.tiles * shape.record_bytes())) as u32
}

#[cube]
fn fetch(ring: &Ring, turn: usize, #[comptime] shape: RingShape) {
    let bytes = comptime!(shape.record_bytes());
    if shape.bulk {
        if lane() == 0 && turn < ring.turns {
            let barrier = ring.barriers + (turn % shape.slots * 8) as u32;
            ptx::barrier_expect(barrier, comptime!(shape.tiles * bytes));
            #[unroll]
            for tile in 0..shape.tiles {
                let to = slot(ring, turn, shape) + comptime!((tile * bytes) as u32);
                ptx::copy_bulk(to, source(ring, turn, tile, shape), barrier, bytes, shape.once);
            }
        }
    } else {
        if turn < ring.turns {
            #[unroll]
            for tile in 0..shape.tiles {
                let to = slot(ring, turn, shape) + comptime!((tile * bytes) as u32);
                let from = source(ring, turn, tile, shape);
                #[unroll]
                for i in 0..comptime!(bytes.div_ceil(512)) {
                    let at = i * 512 + lane() * 16;
                    if at < bytes {
                        ptx::copy_quad(to + at as u32, from + at as u64, shape.once);
                    }
                }
            }
        }
        ptx::commit_copies();
    }
}

/// Starts to fill every slot.
#[cube]
pub fn open(ring: &Ring, #[comptime] shape: RingShape) {
    if shape.bulk {
        if lane() == 0 {
            #[unroll]
            for i in 0..shape.slots {
                ptx::barrier_init(ring.barriers + comptime!(i as u32 * 8));
            }
            ptx::publish_barriers();
        }
        sync_plane();
    }
    #[unroll]
    for turn in 0..shape.slots {
        fetch(ring, turn.runtime(), shape);
    }
}

/// Waits for a turn's records, and returns their address.
#[cube]
pub fn take(ring: &Ring, turn: usize, #[comptime] shape: RingShape) -> u32 {
    if shape.bulk {
        ptx::barrier_wait(ring.barriers + (turn % shape.slots * 8) as u32, turn / shape.slots);
    } else {
        ptx::await_copies(comptime!(shape.slots - 1));
    }
    sync_plane();
    slot(ring, turn, shape)
}

/// Refills a turn's slot, once every lane has used what it read there.
#[cube]
pub fn give_back(ring: &Ring, turn: usize, #[comptime] shape: RingShape) {
    sync_plane();
    fetch(ring, turn + shape.slots, shape);
}
