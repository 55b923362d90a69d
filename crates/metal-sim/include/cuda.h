// The stand-in for CUDA: its built-in functions, and the PTX instructions that src/cuda.rs names.
//
// An asynchronous operation takes effect as late as it may, at the wait for it. Until then its target is poison.
#pragma once
#include "simd.h"

namespace ptx {
using namespace sim;

// Shared memory does not start at address 0 on a real GPU either.
constexpr u32 SHARED_START = 1024;

struct Copy {
    // A barrier's address, or the number of a committed group. All ones in a free entry of `Block::copies`.
    u32 owner, bytes;
    char* to;
    const char* from;
};

// Operands of a warp's matrix instruction, with `b` transposed.
struct Operands {
    float a[16][16], b[8][16];
};

// Lies before a group's shared memory, and starts as all ones. Instructions use a warp's two operands in turn.
struct Block {
    Copy copies[256];
    Operands operands[][2];
};

// A wgmma that has not been waited for, with this thread's two rows of its first operand.
struct Product {
    u32 group, columns;
    bool bfloat;
    u64 descriptor;
    float a[2][16];
};

template <class T, u32 N> struct Queue {
    T entries[N];
    u32 first = 0, next = 0, committed = 0;
    T& push() {
        if (next - first == N) fail(Index, N, N);
        return entries[next++ % N];
    }
    // The oldest entry, if it is not of the last `kept` groups.
    T* pop(u32 T::*group, u32 kept) {
        return first < next && entries[first % N].*group + kept < committed ? &entries[first++ % N] : nullptr;
    }
};

struct Barrier {
    int bytes;
    ushort phase, arrived;
};

SIM_INLINE float widen(u32 pair, u32 high, bool brain) {
    ushort own = pair >> 16 * high;
    return brain ? float(bits<bfloat>(own)) : float(bits<half>(own));
}

SIM_INLINE float dot(const float* a, const float* b) {
    Row parts[4];
    __builtin_memcpy(parts, a, 64), __builtin_memcpy(parts + 2, b, 64);
    Row sums = parts[0] * parts[2] + parts[1] * parts[3];
    return sums[0] + sums[1] + (sums[2] + sums[3]) + (sums[4] + sums[5] + (sums[6] + sums[7]));
}

// Out of line, since a kernel has hundreds of these and is compiled for one short run.
#define PTX __attribute__((noinline))

struct Thread {
    Lane* lane;
    Span memory;
    u32 buffers, line = 0, turn = 0;
    float sums[128];
    Queue<Copy, 256> copies;
    Queue<Product, 32> products;

    PTX Thread(Lane* lane, u32 buffers, u32 block_bytes) : lane(lane), memory(*lane->threadgroup), buffers(buffers) {
        memory.base += block_bytes, memory.size -= block_bytes;
    }

    SIM_INLINE Thread& at(u32 here) { return line = here, *this; }
    SIM_INLINE u32 own() { return lane->index % 32; }
    SIM_INLINE Block& block() { return *(Block*)lane->threadgroup->base; }
    SIM_INLINE Operands& operands() { return block().operands[lane->index / 32][turn++ % 2]; }
    SIM_INLINE void meet() { sim_host.meet(SimdBarrier, line, Uint, 0, 0); }

    SIM_INLINE char* checked(const Span& span, u64 offset, u32 bytes) {
        u32 align = bytes < 16 ? bytes : 16;
        if (SIM_RARE(offset > span.size || offset + bytes > span.size || (offset & (align - 1))))
            sim_host.access(&span, offset, span.size, bytes, align, Uint, false);
        return span.base + offset;
    }
    SIM_INLINE char* shared(u64 address, u32 bytes) { return checked(memory, address - SHARED_START, bytes); }
    char* global(u64 address, u32 bytes) {
        // If no buffer holds it all, the error names the nearest one that starts below it.
        const Span* nearest = lane->buffers;
        for (const Span* span = nearest; span < lane->buffers + buffers; span++) {
            u64 offset = address - u64(span->base);
            if (offset < span->size && offset + bytes <= span->size) return checked(*span, offset, bytes);
            if (offset < address - u64(nearest->base)) nearest = span;
        }
        return checked(*nearest, address - u64(nearest->base), bytes);
    }
    template <class A> SIM_INLINE char* reach(A address, u32 bytes) {
        return sizeof(A) == 8 ? global(address, bytes) : shared(address, bytes);
    }

    template <class... T> SIM_INLINE void nothing(const T&...) {}
    template <class To, class From> SIM_INLINE void move(To& to, From from) { to = To(from); }
    SIM_INLINE void shared_address(auto& to, const void* from) { to = (const char*)from - memory.base + SHARED_START; }
    SIM_INLINE void from_half(float& to, ushort from) { to = widen(from, 0, false); }
    SIM_INLINE void to_half(ushort& to, float from) { to = half(from).raw; }
    SIM_INLINE void exp2(float& to, float x) { to = x < -126 ? 0 : metal::exp2(x); }
    SIM_INLINE void reciprocal(float& to, float x) { to = 1 / x; }
    SIM_INLINE void times(float& to, float a, float b) { to = a * b; }
    SIM_INLINE void permute(u32& to, u32 low, u32 high, u32 picks) {
        to = 0;
        for (u32 i = 0; i < 4; i++) {
            u32 pick = picks >> 4 * i, byte = (u64(high) << 32 | low) >> pick % 8 * 8 & 255;
            to |= (pick & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
        }
    }
    template <int High> SIM_INLINE void both(u32& to, u32 pair) { to = ushort(pair >> 16 * High) * 0x10001u; }
    template <bool Brain> PTX void pack(u32& to, float high, float low) {
        to = Brain ? bfloat(high).raw << 16 | bfloat(low).raw : half(high).raw << 16 | half(low).raw;
    }
    PTX void fma_pair(u32& to, u32 a, u32 b, u32 c) {
        auto one = [&](u32 high) { return metal::fma(widen(a, high, true), widen(b, high, true), widen(c, high, true)); };
        pack<true>(to, one(1), one(0));
    }

    // An address is global if it has 64 bits.
    template <class T, class A> PTX void load(T& a, A address) { a = *(T*)reach(address, 4); }
    template <class T, class A> PTX void load(T& a, T& b, A address) {
        T* from = (T*)reach(address, 8);
        a = from[0], b = from[1];
    }
    template <class T, class A> PTX void load(T& a, T& b, T& c, T& d, A address) {
        T* from = (T*)reach(address, 16);
        a = from[0], b = from[1], c = from[2], d = from[3];
    }
    template <class A, class... T> PTX void store(A address, T... values) {
        char* to = reach(address, 4 * sizeof...(T));
        ((*(T*)to = values, to += 4), ...);
    }
    PTX void count(u32& before, u32 address) { before = (*(u32*)shared(address, 4))++; }
    template <class A> PTX void count_round(u32& before, A address, u32 last) {
        u32* at = (u32*)reach(address, 4);
        before = 0;
        while (!__atomic_compare_exchange_n(at, &before, before >= last ? 0 : before + 1, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
    }

    void place(Operands& both, const u32 (&a)[4], bool brain) {
        for (u32 i = 0; i < 8; i++) both.a[own() / 4 + i / 2 % 2 * 8][own() % 4 * 2 + i % 2 + i / 4 * 8] = widen(a[i / 2], i % 2, brain);
    }
    template <bool Brain>
    PTX void mma(float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, float c0,
                 float c1, float c2, float c3) {
        Operands& both = operands();
        u32 row = own() / 4, column = own() % 4 * 2;
        place(both, {a0, a1, a2, a3}, Brain);
        for (u32 i = 0; i < 4; i++) both.b[row][column + i % 2 + i / 2 * 8] = widen(i < 2 ? b0 : b1, i % 2, Brain);
        meet();
        d0 = c0 + dot(both.a[row], both.b[column]), d1 = c1 + dot(both.a[row], both.b[column + 1]);
        d2 = c2 + dot(both.a[row + 8], both.b[column]), d3 = c3 + dot(both.a[row + 8], both.b[column + 1]);
    }
    PTX void largest(u32& to, u32 word) {
        auto words = (u32*)&operands();
        words[own()] = word;
        meet();
        to = 0;
        for (u32 lane = 0; lane < 32; lane++) to = words[lane] > to ? words[lane] : to;
    }
    PTX void transpose(u32& to, u32 pair) {
        auto cells = (ushort(*)[8])&operands();
        u32 row = own() / 4, column = own() % 4 * 2;
        cells[row][column] = pair, cells[row][column + 1] = pair >> 16;
        meet();
        to = cells[column][row] | cells[column + 1][row] << 16;
    }

    template <int I> SIM_INLINE void clear_sum() { sums[I] = 0; }
    template <int I> PTX void read_sum(float& to) { to = products.first == products.next ? sums[I] : bits<float>(~0u); }
    template <int Columns, bool Brain> PTX void wgmma(u32 a0, u32 a1, u32 a2, u32 a3, u64 descriptor) {
        Operands& both = operands();
        place(both, {a0, a1, a2, a3}, Brain);
        meet();
        Product& product = products.push();
        product.group = products.committed, product.columns = Columns, product.bfloat = Brain, product.descriptor = descriptor;
        for (u32 i = 0; i < 2; i++) __builtin_memcpy(product.a[i], both.a[own() / 4 + 8 * i], 64);
    }
    SIM_INLINE void commit_products() { products.committed++; }
    // The second operand has no swizzle: it is 8x8 matrices of 128 bytes, at the descriptor's two strides.
    PTX void await_products(u32 kept) {
        while (Product* product = products.pop(&Product::group, kept)) {
            auto field = [&](int at) { return (product->descriptor >> at & 0x3fff) * 16; };
            for (u32 i = 0; i < product->columns / 4; i++) {
                u32 column = i / 2 * 8 + own() % 4 * 2 + i % 2;
                Row b[2];
                for (u32 k = 0; k < 2; k++) {
                    char* from = shared(field(0) + column / 8 * field(32) + k * field(16) + column % 8 * 16, 16);
                    b[k] = product->bfloat ? sim::widen((const bfloat*)from) : sim::widen((const half*)from);
                }
                for (u32 row = 0; row < 2; row++) sums[i / 2 * 4 + row * 2 + i % 2] += dot(product->a[row], (float*)b);
            }
        }
        meet();
    }

    Copy start(u32 owner, u32 to, u64 from, u32 bytes) {
        return {owner, bytes, (char*)__builtin_memset(shared(to, bytes), 0xff, bytes), global(from, bytes)};
    }
    PTX void copy(u32 to, u64 from, u64) { copies.push() = start(copies.committed, to, from, 16); }
    SIM_INLINE void commit_copies() { copies.committed++; }
    PTX void await_copies(u32 kept) {
        while (Copy* copy = copies.pop(&Copy::owner, kept)) __builtin_memcpy(copy->to, copy->from, 16);
    }

    // A barrier has one arrival a phase.
    SIM_INLINE Barrier& barrier(u32 address) { return *(Barrier*)shared(address, 8); }
    PTX void barrier_init(u32 address) { barrier(address) = {}; }
    PTX void barrier_expect(u32 bytes, u32 address) {
        if (barrier(address).arrived++) fail(Phase);
        barrier(address).bytes += bytes;
    }
    PTX void copy_bulk(u32 bytes, u32 to, u64 from, u32 address, u64 = 0) {
        for (Copy& copy : block().copies)
            if (copy.owner == ~0u) return void(copy = start(address, to, from, bytes));
        fail(Index, 256, 256);
    }
    PTX void barrier_wait(u32 address, u32 parity) {
        Barrier& state = barrier(address);
        for (u32 tries = 0;; tries++) {
            meet();
            if (own() == 0 && state.phase == parity) land(state, address);
            meet();
            if (state.phase != parity) return meet();
            sim_host.meet(Pause, line, Uint, 0, tries);
        }
    }
    void land(Barrier& state, u32 address) {
        for (Copy& copy : block().copies)
            if (copy.owner == address) __builtin_memcpy(copy.to, copy.from, copy.bytes), state.bytes -= copy.bytes, copy.owner = ~0u;
        if (state.arrived && state.bytes == 0) state.phase ^= 1, state.arrived = 0;
    }
};

struct Place { u32 x, y, z; };

}

using metal::abs, metal::ceil, metal::cos, metal::exp, metal::fabs, metal::floor, metal::fma, metal::isinf, metal::isnan;
using metal::log, metal::max, metal::min, metal::pow, metal::rint, metal::rsqrt, metal::sin, metal::sqrt, metal::tanh;

constexpr int warpSize = 32;
#define __device__
#define __grid_constant__
#define threadIdx ptx::Place{sim_lane->index, 0, 0}
#define blockIdx ptx::Place{sim_lane->group[0], sim_lane->group[1], sim_lane->group[2]}
#define gridDim ptx::Place{sim_lane->groups[0], sim_lane->groups[1], sim_lane->groups[2]}
#define __syncthreads() threadgroup_barrier(metal::mem_flags::mem_none)
#define __syncwarp() simdgroup_barrier(metal::mem_flags::mem_none)
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __shfl_sync(mask, x, lane) simd_shuffle(x, (lane) % 32)
#define __shfl_xor_sync(mask, x, bits) simd_shuffle_xor(x, bits)
#define __shfl_up_sync(mask, x, delta) simd_shuffle_up(x, delta)
#define __shfl_down_sync(mask, x, delta) simd_shuffle_down(x, delta)
#define __any_sync(mask, vote) simd_any(vote)
#define __all_sync(mask, vote) simd_all(vote)
