//! Chooses a product's tiles from the device's properties. No choice here changes a row's bits.

use assay_kernels::cuda::{BLOCK_BYTES, Band, Mma, Product, Wgmma};

use super::{Unit, capability, cores};
use crate::place::Arg;
use crate::site::{Call, Site};

/// About `blocks` blocks of up to `class` rows, each with weights of its own. An ordinary product has one.
#[derive(Clone, Copy)]
pub struct Rows {
    pub class: usize,
    pub blocks: usize,
}

/// The launch of `product` for a step whose number of rows is the first of `words`.
pub fn call(site: &Site, unit: Unit, product: Product, rows: Rows, args: &[Arg], words: &[usize]) -> Call {
    let padded = product.routed.map_or(words[0], |blocks| blocks.most(words[0]) * blocks.size);
    if unit == Unit::Wgmma {
        let kernel = wgmma(site, product, rows);
        let groups = kernel.groups(padded);
        Call::new(kernel, groups, args, words)
    } else if let Some(kernel) = band(site, &product, rows.class) {
        let groups = kernel.groups(padded);
        Call::new(kernel, groups, args, words)
    } else {
        let kernel = mma(site, product, rows);
        let groups = kernel.groups(padded);
        Call::new(kernel, groups, args, words)
    }
}

/// For a matrix with enough tiles, the bands that leave the busiest core the least to do.
fn band(site: &Site, product: &Product, class: usize) -> Option<Band> {
    let (matrix, eights) = (&product.matrix, class.div_ceil(8).min(4));
    let groups = |tiles| class.div_ceil(8 * eights) * matrix.groups(matrix.parts.len(), tiles);
    // Each of a core's four schedulers needs two warps.
    if capability(site) < 90 || product.routed.is_some() || !(4..=64).contains(&class) || groups(7) < cores(site) {
        return None;
    }
    let kernel = |(warps, tiles)| Band { product: product.clone(), warps, tiles, eights, slots: 2, stages: 2 };
    // Two tiles share a warp's loads of the activations, and a group takes about as long to start as one tile takes.
    let work = |&(warps, tiles): &(usize, usize)| {
        groups(warps * tiles).div_ceil(cores(site)) * (warps.div_ceil(4) * (4 * tiles + 1) + 1)
    };
    let room = site.device().shared_bytes as usize;
    let shapes = (7..=16).flat_map(|warps| [(warps, 1), (warps, 2)]).filter(|&(warps, tiles)| warps * tiles <= 24);
    let mut kernel = kernel(shapes.filter(|&shape| kernel(shape).shared_bytes() <= room).min_by_key(work)?);
    (kernel.slots, kernel.stages) = (6, 4);
    // A third of the room is left for the kernels before and after, whose loads overlap with this one's.
    while kernel.shared_bytes() > 2 * room / 3 && kernel.slots + kernel.stages > 4 {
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
    // Blocks that are kept verbatim take many registers and instructions to widen.
    let verbatim = product.matrix.parts.iter().any(|part| part.packing.is_verbatim());
    let most = if verbatim { eights.min(2) } else { most };
    let all = blocks * product.matrix.groups(product.matrix.parts.len(), 1);
    let tiles = all.div_ceil(cores(site)).min(most);
    // Small groups leave room for the next kernel's, whose loads then keep memory busy between the two.
    // With the K types' short records, fewer groups that load further ahead are better, where a core has the room.
    let short = product.matrix.parts.iter().all(|part| part.packing.chunks() == 2) && product.routed.is_none();
    let deep = eights == 1 && short && !verbatim && site.device().shared_bytes >= 3 * (64 << 10);
    let (resident, slots) = match (eights, tiles) {
        // So few groups are bound by what one core can load, and had better have it early.
        _ if all < cores(site) / 8 => (1, 6),
        (1, _) if verbatim => (2, 3),
        (1, 1) if deep => (3, 3),
        _ if deep => (2, 3),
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
    /// Bytes that a core gets from L2 in a cycle.
    const L2_BYTES: usize = 36;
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
