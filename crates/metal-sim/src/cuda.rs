//! Makes C++ of a kernel's CUDA text. Each PTX instruction becomes a call to `include/cuda.h`.

use std::sync::LazyLock;

use assay_device::Source;
use regex_lite::Regex;

use crate::abi::SIMD_WIDTH;
use crate::translate::{MAX_THREADS, Translation, pattern, struct_check, with_entry};

/// The bytes of `ptx::Block`: its own, and those for each warp.
const BLOCK_BYTES: [u32; 2] = [256 * 24, 2 * (256 + 128) * 4];

/// The start of each instruction, the least compute capability that has it, and its call up to the operands.
const INSTRUCTIONS: &[(&str, u32, &str)] = &[
    (r"griddepcontrol|fence\.proxy\.async|cp\.async\.bulk\.prefetch|wgmma\.fence", 90, "nothing("),
    (r"prefetch\.|createpolicy\.|\.reg \.f32 sum<", 80, "nothing("),
    (r"mov\.b32 %0, %1;|cvta\.to\.global\.u64", 0, "move("),
    (r"cvta\.to\.shared\.u64", 0, "shared_address("),
    (r"cvt\.f32\.f16 ", 0, "from_half("),
    (r"cvt\.rn\.f16\.f32 ", 0, "to_half("),
    (r"cvt\.rn\.(b?)f16x2\.f32 ", 80, "pack<BRAIN($1)>("),
    (r"fma\.rn\.bf16x2 ", 80, "fma_pair("),
    (r"\{ \.reg \.b16 h0, h1; mov\.b32 \{h0, h1\}, %1; mov\.b32 %0, \{h(\d), h\d\}; \}", 0, "both<$1>("),
    (r"prmt\.b32 ", 0, "permute("),
    (r"ex2\.approx\.ftz\.f32 ", 0, "exp2("),
    (r"rcp\.approx\.ftz\.f32 ", 0, "reciprocal("),
    (r"mul\.rn\.f32 ", 0, "times("),
    (r"ld\.(?:global|shared)(?:\.v[24]|\.cg)?\.[uf]32 ", 0, "load("),
    (r"st\.(?:global|shared)(?:\.v[24])?\.[uf]32 ", 0, "store("),
    (r"redux\.sync\.max\.u32 %0, %1, 0xffffffff;", 80, "largest("),
    (r"atom\.shared\.add\.u32 %0, \[%1\], 1;", 0, "count("),
    (r"atom\.(?:global|shared)\.inc\.u32 ", 0, "count_round("),
    (r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16 ", 75, "transpose("),
    (r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?)f16\.b?f16\.f32 ", 80, "mma<BRAIN($1)>("),
    (r"mov\.f32 sum(\d+), 0f00000000;", 0, "clear_sum<$1>("),
    (r"mov\.f32 %0, sum(\d+);", 0, "read_sum<$1>("),
    (r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?)f16\..*, 1, 1, 1, 0;", 90, "wgmma<$1, BRAIN($2)>("),
    (r"wgmma\.commit_group", 90, "commit_products("),
    (r"wgmma\.wait_group\.sync\.aligned (\d+)", 90, "await_products($1"),
    (r"cp\.async\.cg\.shared\.global\.L2::cache_hint \[%0\], \[%1\], 16, %2;", 80, "copy("),
    (r"cp\.async\.commit_group", 80, "commit_copies("),
    (r"cp\.async\.wait_group (\d+)", 80, "await_copies($1"),
    (r"cp\.async\.bulk\.shared::cluster\.global\.mbarrier\S* \[%0\], \[%1\], (\d+),", 90, "copy_bulk($1, "),
    (r"mbarrier\.init\.shared::cta\.b64 \[%0\], 1;", 80, "barrier_init("),
    (r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64 _, \[%0\], (\d+);", 90, "barrier_expect($1, "),
    (r"\{ \.reg \.pred done; AGAIN: mbarrier\.try_wait\.parity\.shared::cta\.b64 ", 90, "barrier_wait("),
];

fn call(instruction: &str, operands: &str, capability: u32) -> Result<String, String> {
    static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
        let anchored = |(start, ..): &(&str, _, _)| Regex::new(&format!("^(?:{start})")).expect("the pattern is valid");
        INSTRUCTIONS.iter().map(anchored).collect()
    });
    let mut known = PATTERNS.iter().zip(INSTRUCTIONS).filter(|(_, (_, least, _))| *least <= capability);
    let found = known.find_map(|(pattern, (.., template))| Some((pattern.captures(instruction)?, template)));
    let (captures, template) = found.ok_or_else(|| format!("the simulated sm_{capability} lacks {instruction}"))?;
    let mut start = String::new();
    captures.expand(template, &mut start);
    let start = start.replace("BRAIN(b)", "true").replace("BRAIN()", "false");
    let operands: Vec<_> = operands.split('(').skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)).collect();
    Ok(format!("sim_thread.at(__LINE__).{start}{});", operands.join(", ")))
}

pub fn translate(source: &Source, capability: u32) -> Result<Translation, String> {
    let head = pattern!(r#"extern "C" __global__ void __launch_bounds__\((\d{1,4})[^)]*\)\s*(\w+)\(([^)]*)\) \{"#);
    let head = head.captures(&source.text).filter(|head| head[2] == source.entry);
    let head = head.ok_or_else(|| format!("there is no kernel named {}", source.entry))?;
    let (before, body) = source.text.split_once(&head[0]).unwrap_or_default();
    let max_threads = head[1].parse().unwrap_or(0).min(MAX_THREADS);

    let parameters: Vec<_> = head[3].split(", ").collect();
    let variable = |(index, declared): (usize, &&str)| {
        let span = format!("sim_lane->buffers[{index}]");
        match declared.split_once('*') {
            Some((ty, _)) => format!("{declared} = ({ty}*){span}.base;"),
            None => format!("{} {declared} = *(info_st*){span}.base;", struct_check(&span, "info_st")),
        }
    };
    let variables: String = parameters.iter().enumerate().map(variable).collect();
    let block_bytes = BLOCK_BYTES[0] + BLOCK_BYTES[1] * max_threads.div_ceil(SIMD_WIDTH as u32);
    let mut text = format!(
        "#include <metal_stdlib>\n#include <cuda.h>\n#line 1\n{before}\
         SIM_INLINE void sim_kernel(sim::Lane* sim_lane, uint& sim_needed) {{{variables}\
         __attribute__((uninitialized)) ptx::Thread sim_thread(sim_lane, {}, {block_bytes});",
        parameters.len(),
    );

    let shared = pattern!(r"extern __shared__ __align__\(\d+\) char (\w+)\[\];");
    let body = shared.replace(body, "char* const $1 = sim_thread.memory.base;");
    let mut pieces = body.split("asm ");
    text += pieces.next().unwrap_or_default();
    for piece in pieces {
        let parts = piece.split_once("(\"").and_then(|(_, rest)| rest.split_once('"'));
        let parts = parts.and_then(|(instruction, rest)| Some((instruction, rest.split_once(';')?)));
        let (instruction, (operands, after)) = parts.ok_or("the simulator cannot read an asm statement")?;
        text += &call(instruction, operands, capability)?;
        text += after;
    }
    let (shared_bytes, arguments) = (source.shared_bytes, parameters.len());
    Ok(Translation {
        text: with_entry(&text),
        max_threads,
        shared_bytes,
        group_bytes: block_bytes + shared_bytes,
        arguments,
    })
}
