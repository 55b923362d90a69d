//! Small pieces that many kernels share.

use cubecl::intrinsic;
use cubecl::prelude::*;
use cubecl_core as cubecl;
use half::f16;

use crate::emit::capability;

pub type Quad = Vector<u32, Const<4>>;
pub type Floats = Vector<f32, Const<4>>;
pub type Halves = Vector<u16, Const<4>>;

/// Below any score, yet finite, so that differences of it are never NaN.
pub const MASKED: f32 = -1e30;

#[cube]
pub fn thread() -> usize {
    UNIT_POS_X as usize
}

#[cube]
pub fn lane() -> usize {
    thread() % 32
}

#[cube]
pub fn warp() -> usize {
    thread() / 32
}

#[cube]
pub fn filled(value: f32, #[comptime] count: usize) -> Array<Floats> {
    let mut out = Array::<Floats>::new(count);
    #[unroll]
    for i in 0..count {
        out[i] = Floats::new(value);
    }
    out
}

/// The value of `x` now. Given a mutable variable itself, `gpu_asm!` would pass its address.
#[cube]
pub fn read<T: CubePrimitive>(x: T) -> T {
    intrinsic!(|scope| x.read_value(scope).into())
}

/// Lets the next kernel start early, on devices with dependent launch.
#[cube]
pub fn release_next() {
    let capability = capability();
    if comptime!(capability >= 90) {
        gpu_asm!("griddepcontrol.launch_dependents;");
    }
}

/// Waits for all earlier kernels. Before this a kernel may read only weights, the step's table and what earlier
/// steps left, and write nothing.
/// Every kernel must call it, even a group with no work: later kernels rely on the chain of waits.
#[cube]
pub fn await_earlier() {
    let capability = capability();
    if comptime!(capability >= 90) {
        gpu_asm!("griddepcontrol.wait;");
    }
}

#[cube]
pub fn begin() {
    release_next();
    await_earlier();
}

/// On CUDA, CubeCL's own reductions are loops that stay rolled, and take over twice as long.
#[cube]
pub fn warp_sum<N: Numeric>(value: N) -> N {
    let capability = capability();
    if comptime!(capability > 0) {
        let mut sum = value;
        #[unroll]
        for step in 0..5u32 {
            sum += plane_shuffle_xor(sum, comptime!(1u32 << step));
        }
        sum
    } else {
        plane_sum(value)
    }
}

/// A word whose order is that of `value`.
#[cube]
pub fn sortable(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(bits >> 31 == 0, bits | 0x8000_0000u32, !bits)
}

/// The largest of a warp's values, none of which is NaN.
#[cube]
pub fn warp_max(value: f32) -> f32 {
    let capability = capability();
    if comptime!(capability >= 80) {
        let word = largest_word(sortable(value));
        f32::reinterpret(select(word >> 31 == 0, !word, word & 0x7fff_ffff))
    } else {
        plane_max(value)
    }
}

/// The largest of a warp's words.
#[cube]
pub fn largest_word(word: u32) -> u32 {
    let capability = capability();
    if comptime!(capability >= 80) {
        let largest: u32;
        let word = read::<u32>(word);
        gpu_asm!("redux.sync.max.u32 {}, {}, 0xffffffff;", out(_) largest, in(_) word);
        largest
    } else {
        plane_max(word)
    }
}

/// Widens f16 bits. CUDA's own half type would need the toolkit's headers at run time.
#[cube]
pub fn from_half(bits: u16) -> f32 {
    let capability = capability();
    if comptime!(capability > 0) {
        let value: f32;
        let bits = read::<u16>(bits);
        gpu_asm!("cvt.f32.f16 {}, {};", out(_) value, in(_) bits, options(pure, nomem));
        value
    } else {
        f32::cast_from(f16::reinterpret(bits))
    }
}

#[cube]
pub fn from_halves(bits: Halves) -> Floats {
    let mut four = Floats::empty();
    #[unroll]
    for i in 0..4usize {
        four.insert(i, from_half(bits.extract(i)));
    }
    four
}

#[cube]
pub fn to_half(value: f32) -> u16 {
    let capability = capability();
    if comptime!(capability > 0) {
        let bits: u16;
        let value = read::<f32>(value);
        gpu_asm!("cvt.rn.f16.f32 {}, {};", out(_) bits, in(_) value, options(pure, nomem));
        bits
    } else {
        u16::reinterpret(f16::cast_from(value))
    }
}

/// A power of two near `size`. Values up to `size` are divided by it before they are narrowed to f16.
#[cube]
pub fn unit_of(size: f32) -> f32 {
    f32::reinterpret(((u32::reinterpret(size) >> 23) & 255).clamp(40u32, 230u32) << 23)
}

/// The exact reciprocal of a power of two.
#[cube]
pub fn inverse(unit: f32) -> f32 {
    f32::reinterpret(0x7f00_0000u32 - u32::reinterpret(unit))
}

/// The sum, or else the largest, of one value from each thread of a group, in a fixed order.
#[cube]
pub fn across_group(value: f32, #[comptime] largest: bool, #[comptime] threads: usize) -> f32 {
    let warps = comptime!(threads / 32);
    let mut parts = Shared::<[f32]>::new_slice(warps);
    let part = if largest { warp_max(value) } else { warp_sum::<f32>(value) };
    sync_cube();
    if lane() == 0 {
        parts[warp()] = part;
    }
    sync_cube();
    let mut total = parts[0];
    #[unroll]
    for i in 1..warps {
        total = if largest { total.max(parts[i]) } else { total + parts[i] };
    }
    total
}
