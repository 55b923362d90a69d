//! The table of words that describes a step. The host writes it; recorded kernels read it.

use cubecl::prelude::*;
use cubecl_core as cubecl;

/// Positions in a page of the cache.
pub const PAGE: usize = 16;
/// Words in each entry. The table starts with an entry for each row: its token, its position, where its sequence's
/// pages start in the table, and the first row of its run.
pub const ENTRY: usize = 4;
/// The most rows in a span. A span's entry is its first row and its length; all its rows are of one run.
pub const SPAN: usize = 16;

#[cube]
pub fn token(table: &[u32], row: usize) -> usize {
    table[row * ENTRY] as usize
}

#[cube]
pub fn position(table: &[u32], row: usize) -> usize {
    table[row * ENTRY + 1] as usize
}

#[cube]
pub fn pages_at(table: &[u32], row: usize) -> usize {
    table[row * ENTRY + 2] as usize
}

#[cube]
pub fn run_start(table: &[u32], row: usize) -> usize {
    table[row * ENTRY + 3] as usize
}

/// The page that holds `position` of the sequence of `row`.
#[cube]
pub fn page(table: &[u32], row: usize, position: usize) -> usize {
    table[pages_at(table, row) + position / PAGE] as usize
}

/// An entry of the section of runs.
#[derive(CubeType)]
pub struct Run {
    pub first: usize,
    /// 0 if the entry is padding.
    pub len: usize,
    /// The slots of recurrent state that it reads and writes.
    pub from: usize,
    pub to: usize,
}

#[cube]
pub fn run(runs: &[u32], index: usize) -> Run {
    let at = index * ENTRY;
    Run { first: runs[at] as usize, len: runs[at + 1] as usize, from: runs[at + 2] as usize, to: runs[at + 3] as usize }
}
