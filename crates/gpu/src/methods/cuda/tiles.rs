//! Chooses a product's tiles from the device's properties. No choice here changes a row's bits.

use assay_kernels::cuda::{BLOCK_BYTES, Band, Mma, Product, SLICES, Total, Wgmma};

use super::{Unit, capability, cores};
use crate::place::Arg;
use crate::site::{Call, Site};

/// Bytes that a core gets from L2 in a cycle.
const L2_BYTES: usize = 36;

/// About `blocks` blocks of up to `class` rows, each with weights of its own. An ordinary product has one.
#[derive(Clone, Copy)]
pub struct Rows {
    pub class: usize,
    pub blocks: usize,
}

/// The launches of `product` on the number of rows that is the first of `words`.
pub fn calls(site: &Site, unit: Unit, product: Product, rows: Rows, mut args: [Arg; 9], words: [usize; 2]) -> Vec<Call> {
    if unit == Unit::Wgmma {
        let kernel = wgmma(site, product, rows);
        let groups = kernel.groups(words[0]);
        vec![Call::new(kernel, groups, &args, &words)]
    } else if let Some(kernel) = band(site, &product, rows.class) {
        let total = (kernel.splits > 1).then_some(Total(product)).map(|total| {
            args[1] = site.scratch("slices", total.bytes(words[0]));
            let groups = total.groups(words[0]);
            Call::new(total, groups, &args, &words)
        });
        let groups = kernel.groups(words[0]);
        [Call::new(kernel, groups, &args, &words)].into_iter().chain(total).collect()
    } else {
        let kernel = mma(site, product, rows);
        let groups = kernel.groups(words[0]);
        vec![Call::new(kernel, groups, &args, &words)]
    }
}

/// The bands that take the fewest cycles, by a rough model, unless `Mma` would take fewer.
fn band(site: &Site, product: &Product, class: usize) -> Option<Band> {
    /// Cycles that a warp takes to unpack a chunk of a tile, and to multiply it by eight rows.
    const UNPACK: usize = 110;
    const MULTIPLY: usize = 40;
    /// Cycles that a group takes to start and end, and that `Total` takes.
    const GROUP: usize = 2500;
    const TOTAL: usize = 3500;

    let (matrix, eights) = (&product.matrix, class.div_ceil(8).min(4));
    if capability(site) < 90 || product.routed.is_some() || !(4..=64).contains(&class) {
        return None;
    }
    let (blocks, chunks) = (class.div_ceil(8 * eights), product.input.chunks());
    let chunk_bytes = matrix.bytes() / (matrix.tiles() * chunks);
    let cycles = |&(warps, tiles, splits): &(usize, usize, usize)| {
        let groups = blocks * splits * matrix.groups(matrix.parts.len(), warps * tiles);
        let loading = (eights * BLOCK_BYTES + warps * tiles * chunk_bytes) / L2_BYTES;
        // A core has four schedulers, and a lone warp leaves one idle half of the time.
        let multiplying = warps.div_ceil(4).max(2) * tiles * (UNPACK + eights * MULTIPLY);
        let reading = warps * (16 * eights + 10 * tiles);
        let chunk = loading.max(multiplying + reading / 4);
        groups.div_ceil(cores(site)) * (chunks.div_ceil(splits) * chunk + GROUP) + usize::from(splits > 1) * TOTAL
    };
    let room = site.device().shared_bytes as usize;
    let Mma { tiles, resident, .. } = mma(site, product.clone(), Rows { class, blocks: 1 });
    let loading = (class.min(32) * BLOCK_BYTES / 8 + tiles * chunk_bytes) / L2_BYTES;
    let chunk = loading.max(tiles * (UNPACK + eights * MULTIPLY) / 4);
    let waves = (blocks * matrix.groups(matrix.parts.len(), tiles)).div_ceil(cores(site));
    let to_beat = waves * (chunks * chunk + GROUP / resident);

    let shapes = (4..=16).flat_map(|warps| [1, 2].map(|tiles| (warps, tiles)));
    let shapes = shapes.flat_map(|(warps, tiles)| [1, 2, 4, SLICES].map(|splits| (warps, tiles, splits)));
    let kernel = |(warps, tiles, splits)| Band { product: product.clone(), warps, tiles, eights, splits, slots: 2, stages: 2, resident: 1 };
    let better = shapes.filter(|shape| cycles(shape) < to_beat && kernel(*shape).shared_bytes() <= room);
    let mut kernel = kernel(better.min_by_key(cycles)?);
    (kernel.slots, kernel.stages) = (kernel.turns().min(6), kernel.turns().min(4));
    while kernel.shared_bytes() > room {
        *(if kernel.slots >= kernel.stages && kernel.slots > 2 { &mut kernel.slots } else { &mut kernel.stages }) -= 1;
    }
    Some(kernel)
}

fn mma(site: &Site, product: Product, Rows { class, blocks }: Rows) -> Mma {
    let eights = class.div_ceil(8).min(4);
    // More rows make activations the larger traffic, so more tiles share them, while every core still has a group.
    let most = match class {
        ..=2 => 1,
        3..=8 => 2,
        _ => 4,
    };
    let tiles = (blocks * product.matrix.groups(product.matrix.parts.len(), 1)).div_ceil(cores(site)).min(most);
    // Small groups leave room for the next kernel's, whose loads then keep memory busy between the two.
    // With the K types' short records, three groups that load further ahead beat four, where a core has the room.
    let short = product.matrix.parts.iter().all(|part| part.packing.chunks() == 2) && product.routed.is_none();
    let deep = (eights, tiles) == (1, 1) && short && site.device().shared_bytes >= 3 * (64 << 10);
    let (resident, slots) = match (eights, tiles) {
        _ if deep => (3, 3),
        (1, 1) => (4, 2),
        (1, _) => (3, 2),
        _ => (1, 4),
    };
    let (bulk, once) = (capability(site) >= 90, class <= 32);
    let mut kernel = Mma { product, tiles, eights, slots: 1, deep, bulk, once, resident };
    kernel.slots = kernel.turns().min(slots);
    while kernel.shared_bytes() > site.device().shared_bytes as usize && kernel.slots * kernel.tiles > 1 {
        *(if kernel.slots > 1 { &mut kernel.slots } else { &mut kernel.tiles }) -= 1;
    }
    kernel
}

/// The tiles whose waves of groups take the fewest cycles, by a rough model of one chunk.
fn wgmma(site: &Site, product: Product, Rows { class, blocks }: Rows) -> Wgmma {
    /// Cycles that four warps take to unpack a chunk, and to multiply it by eight rows; and that any chunk costs.
    const UNPACK: usize = 200;
    const MULTIPLY: usize = 32;
    const OVERHEAD: usize = 150;

    let (class, packing) = (class.max(16), product.matrix.parts[0].packing);
    let cycles = |&(tiles, eights): &(usize, usize)| {
        let groups = blocks * class.div_ceil(8 * eights) * product.matrix.groups(product.matrix.parts.len(), tiles);
        let loading = (eights * BLOCK_BYTES + tiles * packing.bytes() / packing.chunks()) / L2_BYTES;
        let multiplying = tiles / 4 * (eights * MULTIPLY).max(UNPACK);
        groups.div_ceil(cores(site)) * (loading.max(multiplying) + OVERHEAD)
    };
    // The sums of a group must fit in a core's registers, and a block of experts is one group's rows.
    let allowed = |&(tiles, eights): &(usize, usize)| {
        tiles * eights <= 256 && eights * 8 <= class && (product.routed.is_none() || eights * 8 == class)
    };
    let shapes = [4, 8, 12, 16].into_iter().flat_map(|tiles| [2, 4, 8, 16, 32].map(|eights| (tiles, eights)));
    let (tiles, eights) = shapes.filter(allowed).min_by_key(cycles).unwrap_or((4, 2));

    let mut kernel = Wgmma { product, tiles, eights, slots: 4, stages: 4 };
    while kernel.shared_bytes() > site.device().shared_bytes as usize && kernel.slots + kernel.stages > 3 {
        let weights_lead = kernel.slots > 1 && (kernel.slots * packing.chunks() >= kernel.stages || kernel.stages == 2);
        *(if weights_lead { &mut kernel.slots } else { &mut kernel.stages }) -= 1;
    }
    kernel
}
