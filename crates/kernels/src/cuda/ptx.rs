//! Single PTX instructions. Global addresses are `u64`, and shared addresses `u32`.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use crate::math::{Floats, Quad, read};

pub type Pair = Vector<u32, Const<2>>;

#[cube]
pub fn global<T: CubePrimitive>(buffer: &[T]) -> u64 {
    let address: u64;
    gpu_asm!("cvta.to.global.u64 {}, {};", out(_) address, in(_) buffer.as_ptr(), options(pure, nomem));
    address
}

#[cube]
pub fn declare_shared(#[comptime] bytes: usize) -> Shared<[u16]> {
    Shared::<[u16]>::new_aligned_slice(comptime!(bytes / 2), 128usize)
}

#[cube]
pub fn shared_address(memory: &[u16]) -> u32 {
    let address: u64;
    gpu_asm!("cvta.to.shared.u64 {}, {};", out(_) address, in(_) memory.as_ptr(), options(pure, nomem));
    address as u32
}

/// Declares shared memory, and returns its address.
#[cube]
pub fn shared(#[comptime] bytes: usize) -> u32 {
    shared_address(&declare_shared(bytes))
}

#[cube]
pub fn load_quad(address: u64) -> Quad {
    let value: Quad;
    let address = read::<u64>(address);
    gpu_asm!("ld.global.v4.u32 {}, [{}];", out(_) value, in(_) address);
    value
}

/// Passes by L1, which may hold an older value until this kernel has waited for the one before.
#[cube]
pub fn load_fresh(address: u64) -> u32 {
    let value: u32;
    let address = read::<u64>(address);
    gpu_asm!("ld.global.cg.u32 {}, [{}];", out(_) value, in(_) address);
    value
}

#[cube]
pub fn store_word(address: u64, value: u32) {
    let (address, value) = (read::<u64>(address), read::<u32>(value));
    gpu_asm!("st.global.u32 [{}], {};", in(_) address, in(_) value);
}

#[cube]
pub fn store_quad(address: u64, value: Quad) {
    let (address, value) = (read::<u64>(address), read::<Quad>(value));
    gpu_asm!("st.global.v4.u32 [{}], {};", in(_) address, in(_) value);
}

#[cube]
pub fn prefetch(address: u64) {
    let address = read::<u64>(address);
    gpu_asm!("prefetch.global.L2 [{}];", in(_) address);
}

#[cube]
pub fn shared_quad(address: u32) -> Quad {
    let value: Quad;
    let address = read::<u32>(address);
    gpu_asm!("ld.shared.v4.u32 {}, [{}];", out(_) value, in(_) address);
    value
}

#[cube]
pub fn shared_pair(address: u32) -> Pair {
    let value: Pair;
    let address = read::<u32>(address);
    gpu_asm!("ld.shared.v2.u32 {}, [{}];", out(_) value, in(_) address);
    value
}

#[cube]
pub fn shared_word(address: u32) -> u32 {
    let value: u32;
    let address = read::<u32>(address);
    gpu_asm!("ld.shared.u32 {}, [{}];", out(_) value, in(_) address);
    value
}

#[cube]
pub fn shared_floats(address: u32) -> Floats {
    let value: Floats;
    let address = read::<u32>(address);
    gpu_asm!("ld.shared.v4.f32 {}, [{}];", out(_) value, in(_) address);
    value
}

#[cube]
pub fn share_floats(address: u32, value: Floats) {
    let (address, value) = (read::<u32>(address), read::<Floats>(value));
    gpu_asm!("st.shared.v4.f32 [{}], {};", in(_) address, in(_) value);
}

#[cube]
pub fn share_word(address: u32, value: u32) {
    let (address, value) = (read::<u32>(address), read::<u32>(value));
    gpu_asm!("st.shared.u32 [{}], {};", in(_) address, in(_) value);
}

/// Counts an arrival, and says whether it was the last of `count`. The counter is then 0 again.
#[cube]
pub fn arrive_last<A: Int>(address: A, count: u32, #[comptime] space: &str) -> bool {
    let before: u32;
    let last = count - 1;
    let address = read::<A>(address);
    gpu_asm!("atom.{space}.inc.u32 {}, [{}], {};", out(_) before, in(_) address, in(_) last);
    before == last
}

/// Adds 1 to a word of shared memory, and returns what it held.
#[cube]
pub fn count_shared(address: u32) -> u32 {
    let before: u32;
    let address = read::<u32>(address);
    gpu_asm!("atom.shared.add.u32 {}, [{}], 1;", out(_) before, in(_) address);
    before
}

/// Two values as bf16, or else as f16, with `low` in the low half.
#[cube]
pub fn pack(low: f32, high: f32, #[comptime] bfloat: bool) -> u32 {
    let kind = comptime!(if bfloat { "bf16x2" } else { "f16x2" });
    let pair: u32;
    let (high, low) = (read::<f32>(high), read::<f32>(low));
    gpu_asm!("cvt.rn.{kind}.f32 {}, {}, {};", out(_) pair, in(_) high, in(_) low, options(pure, nomem));
    pair
}

/// Hides that a value is a constant, for instructions that take only registers.
#[cube]
pub fn register(value: u32) -> u32 {
    let out: u32;
    let value = read::<u32>(value);
    gpu_asm!("mov.b32 {}, {};", out(_) out, in(_) value, options(pure, nomem));
    out
}

/// `a * b + c` on pairs of bf16. Subnormal inputs count.
#[cube]
pub fn fma_pair(a: u32, b: u32, c: u32) -> u32 {
    let pair: u32;
    let (a, b, c) = (read::<u32>(a), read::<u32>(register(b)), read::<u32>(register(c)));
    gpu_asm!("fma.rn.bf16x2 {}, {}, {}, {};", out(_) pair, in(_) a, in(_) b, in(_) c, options(pure, nomem));
    pair
}

#[cube]
pub fn mul_pair(a: u32, b: u32) -> u32 {
    fma_pair(a, b, 0x8000_8000u32)
}

/// Byte `i` of the result is the one of `low` and `high` that nibble `i` of `picks` names. Nibbles must be below 8.
#[cube]
pub fn permute(low: u32, high: u32, picks: u32) -> u32 {
    let out: u32;
    let (low, high, picks) = (read::<u32>(low), read::<u32>(high), read::<u32>(picks));
    gpu_asm!("prmt.b32 {}, {}, {}, {};", out(_) out, in(_) low, in(_) high, in(_) picks, options(pure, nomem));
    out
}

/// Half `half` of a pair, in both halves.
#[cube]
pub fn both(pair: u32, #[comptime] half: usize) -> u32 {
    let out: u32;
    let pair = read::<u32>(pair);
    gpu_asm!(
        "{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, {pair}; mov.b32 {out}, {{h{half}, h{half}}}; }}",
        out = out(_) out, pair = in(_) pair, options(pure, nomem)
    );
    out
}

#[cube]
pub fn exp2(x: f32) -> f32 {
    let out: f32;
    let x = read::<f32>(x);
    gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) out, in(_) x, options(pure, nomem));
    out
}

#[cube]
pub fn reciprocal(x: f32) -> f32 {
    let out: f32;
    let x = read::<f32>(x);
    gpu_asm!("rcp.approx.ftz.f32 {}, {};", out(_) out, in(_) x, options(pure, nomem));
    out
}

/// A product that the compiler cannot fuse with a sum. It might do so in one variant of a kernel and not in another.
#[cube]
pub fn times(a: f32, b: f32) -> f32 {
    let out: f32;
    let (a, b) = (read::<f32>(a), read::<f32>(b));
    gpu_asm!("mul.rn.f32 {}, {}, {};", out(_) out, in(_) a, in(_) b, options(pure, nomem));
    out
}

/// Transposes a warp's 8x8 matrix of 16-bit values.
#[cube]
pub fn transpose(pair: u32) -> u32 {
    let out: u32;
    let pair = read::<u32>(pair);
    gpu_asm!("movmatrix.sync.aligned.m8n8.trans.b16 {}, {};", out(_) out, in(_) pair, options(nomem));
    out
}

/// A 16x16 matrix times a 16x8 matrix, plus `sums`.
#[cube]
pub fn mma(a: Quad, b0: u32, b1: u32, sums: Floats, #[comptime] bfloat: bool) -> Floats {
    let kind = comptime!(if bfloat { "bf16" } else { "f16" });
    let out: Floats;
    let (a, b0, b1, sums) = (read::<Quad>(a), read::<u32>(b0), read::<u32>(b1), read::<Floats>(sums));
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {}, {}, {{{}, {}}}, {};",
        out(_) out, in(_) a, in(_) b0, in(_) b1, in(_) sums, options(nomem)
    );
    out
}

#[cube]
pub fn quad(a: u32, b: u32, c: u32, d: u32) -> Quad {
    let mut out = Quad::empty();
    out.insert(0usize, a);
    out.insert(1usize, b);
    out.insert(2usize, c);
    out.insert(3usize, d);
    out
}

/// Starts a barrier that one thread arrives at, with the bytes of its copies.
#[cube]
pub fn barrier_init(barrier: u32) {
    let barrier = read::<u32>(barrier);
    gpu_asm!("mbarrier.init.shared::cta.b64 [{}], 1;", in(_) barrier);
}

/// Shows new barriers to the copy engine.
#[cube]
pub fn publish_barriers() {
    gpu_asm!("fence.proxy.async.shared::cta;");
}

#[cube]
pub fn barrier_expect(barrier: u32, #[comptime] bytes: usize) {
    let barrier = read::<u32>(barrier);
    gpu_asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {bytes};", in(_) barrier);
}

/// Waits for the end of use number `turn` of a barrier.
#[cube]
pub fn barrier_wait(barrier: u32, turn: usize) {
    let parity = turn as u32 & 1;
    let barrier = read::<u32>(barrier);
    gpu_asm!(
        "{{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [{}], {}; @!done bra AGAIN; }}",
        in(_) barrier, in(_) parity
    );
}

/// A cache policy. Data that is read `once` leaves L2 first, which keeps activations and code there.
#[cube]
pub fn policy(#[comptime] once: bool) -> u64 {
    let kind = comptime!(if once { "evict_first" } else { "evict_unchanged" });
    let out: u64;
    gpu_asm!("createpolicy.fractional.L2::{kind}.b64 {}, 1.0;", out(_) out, options(pure, nomem));
    out
}

#[cube]
pub fn copy_bulk(to: u32, from: u64, barrier: u32, #[comptime] bytes: usize, #[comptime] once: bool) {
    if once {
        let hint = policy(true);
        let (to, from, barrier, hint) = (read::<u32>(to), read::<u64>(from), read::<u32>(barrier), read::<u64>(hint));
        gpu_asm!(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [{}], [{}], {bytes}, [{}], {};",
            in(_) to, in(_) from, in(_) barrier, in(_) hint
        );
    } else {
        let (to, from, barrier) = (read::<u32>(to), read::<u64>(from), read::<u32>(barrier));
        gpu_asm!(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {bytes}, [{}];",
            in(_) to, in(_) from, in(_) barrier
        );
    }
}

#[cube]
pub fn copy_quad(to: u32, from: u64, #[comptime] once: bool) {
    let hint = policy(once);
    let (to, from, hint) = (read::<u32>(to), read::<u64>(from), read::<u64>(hint));
    gpu_asm!("cp.async.cg.shared.global.L2::cache_hint [{}], [{}], 16, {};", in(_) to, in(_) from, in(_) hint);
}

#[cube]
pub fn commit_copies() {
    gpu_asm!("cp.async.commit_group;");
}

#[cube]
pub fn await_copies(#[comptime] pending: usize) {
    gpu_asm!("cp.async.wait_group {pending};");
}
