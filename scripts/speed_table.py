#!/usr/bin/env python3
"""Print the speed table for this machine, as Markdown. It needs only Python and this build:

    cargo build --release --workspace --bins --example seeded_model

Model files are seeded noise in real shapes, written on first use. With --peer, each CPU test also runs on llama.cpp.
On a GPU, each test's logits are held against the CPU's, with the same rows, depth and streams.
"""

import argparse
import array
import json
import math
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
FLOAT_RECIPES = {"f32", "f16", "bf16"}
# Each device rounds in its own way, and the CPU takes activations to 8 bits. A wrong kernel is off by about 1.
MOST_ERROR = 0.1
UNTIED = {"llama-8b", "qwen3-30b-a3b", "qwen35-9b"}


class Test(NamedTuple):
    shape: str
    recipe: str
    name: str  # ppN reads a prompt of N tokens; tgN generates N
    target: float | None = None  # on the CPU a ratio to llama.cpp; on a GPU, an H100's tokens a second
    depth: int = 0
    streams: int = 1
    threads: int | None = None
    isa: str | None = None

    def label(self) -> str:
        notes = [
            f"depth {self.depth:,}" if self.depth else "",
            f"{self.streams} streams" if self.streams > 1 else "",
            f"{self.threads} thread" if self.threads else "",
            self.isa or "",
        ]
        return ", ".join([self.name, *filter(None, notes)])


CPU_TARGETS = [
    Test("llama-1b", "q4_k_m", "pp512", 3.5),
    Test("llama-1b", "q4_0", "pp512", 2.8),
    Test("llama-1b", "q8_0", "pp512", 5.0),
    Test("llama-1b", "bf16", "pp512", 1.9),
    Test("llama-8b", "q4_k_m", "pp128", 3.0),
    Test("smol-135m", "bf16", "pp512", 2.0),
    Test("llama-1b", "q4_k_m", "tg32", 1.1),
    Test("llama-1b", "q4_k_m", "tg32", 2.0, depth=4096),
    Test("smol-135m", "bf16", "tg32", 1.3),
]
GPU_TARGETS = [
    Test("llama-8b", "q4_k_m", "tg128", 540),
    Test("llama-8b", "q4_k_m", "pp512", 25_000),
    Test("llama-8b", "q4_k_m", "pp250", 19_000),
    Test("llama-8b", "q4_k_m", "pp4096", 26_000),
    Test("llama-8b", "q4_k_m", "tg64", 370, depth=16_384),
    Test("llama-8b", "q4_k_m", "tg64", 9_700, depth=128, streams=32),
    Test("llama-8b", "q8_0", "tg128", 330),
    Test("llama-8b", "bf16", "tg128", 187),
    Test("llama-8b", "bf16", "pp512", 32_000),
    Test("llama-1b", "q4_k_m", "tg128", 1_800),
    Test("llama-1b", "bf16", "tg128", 1_020),
    Test("smol-135m", "bf16", "tg128", 2_100),
]
TYPES = (
    "f32 f16 bf16 q8_0 q6_k q5_k q5_1 q5_0 q4_k q4_1 q4_0 q3_k q2_k iq4_xs iq4_nl iq3_s iq3_xxs "
    "iq2_s iq2_xs iq2_xxs iq1_m iq1_s mxfp4 nvfp4 tq2_0 tq1_0 q2_0 q1_0"
)


def suite(name: str, on_cpu: bool) -> list[Test]:
    both = ["pp128", "tg16"] if on_cpu else ["pp512", "tg128"]
    usual = Test("llama-1b" if on_cpu else "llama-8b", "q4_k_m", both[1])
    if name == "targets":
        return CPU_TARGETS if on_cpu else GPU_TARGETS
    if name == "types":
        return [Test("llama-slice", recipe, test) for recipe in TYPES.split() for test in both]
    if name == "families":
        slices = [
            f"{family}-slice" for family in ["qwen3-moe", "phi3", "gemma3", "gemma4", "gpt-oss", "deepseek", "glm5"]
        ]
        shapes = ["qwen3-1.7b", "qwen35-2b", *slices] if on_cpu else ["qwen35-9b", "qwen3-30b-a3b", "glm5-8-layers"]
        return [Test(shape, "q4_k_m", test) for shape in ["llama-3b", *shapes] for test in both]
    tests = [usual._replace(name=f"pp{tokens}") for tokens in [2, 7, 33, 64, 77, 1000]]
    tests += [usual._replace(streams=streams) for streams in [1, 2, 4, 8, 16]]
    if not on_cpu:
        return tests + [usual._replace(depth=depth) for depth in [1024, 4096, 32_768]]
    tests += [Test("smol-135m", "bf16", test, depth=8192) for test in both]
    tests += [usual._replace(name=test, threads=1) for test in both]
    return tests + [usual._replace(name=test, isa=isa) for isa in ["avx2-vnni", "avx2"] for test in both]


def output(command: list[str], environment: dict[str, str] | None = None) -> str:
    environment = {**os.environ, **(environment or {})}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode != 0:
        cause = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
        raise RuntimeError(f"{shlex.join(command)}: {cause[0]}")
    return done.stdout


def model_file(test: Test, args: argparse.Namespace) -> str:
    path = Path(args.models) / f"{test.shape}-{test.recipe}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        output([args.generator, test.shape, test.recipe, str(path)])
    return str(path)


def time_ours(test: Test, path: str, args: argparse.Namespace) -> dict[str, Any]:
    prompt, generate = (test.name[2:], "0") if test.name.startswith("pp") else ("0", test.name[2:])
    command = [args.assay, "bench", path, "--json", "--device", args.device, "-p", prompt, "-n", generate]
    command += ["-d", str(test.depth), "--streams", str(test.streams), "-r", str(args.runs)]
    command += ["-t", str(test.threads or args.threads)]
    [result] = json.loads(output(shlex.split(args.wrap) + command, {"ASSAY_CPU_ISA": test.isa} if test.isa else None))
    return dict(result)


def last_logits(test: Test, path: str, device: str, args: argparse.Namespace) -> list[float]:
    """Those of the test's whole prompt, or of its second generated row."""
    generated = 0 if test.name.startswith("pp") else 2
    prompt = test.depth + (1 if generated else int(test.name[2:]))
    # Short ids keep a long context within the limit of one argument.
    ids = random.Random(0).choices(range(100), k=prompt + generated)
    with tempfile.NamedTemporaryFile() as out:
        command = [args.assay, "logits", path, "--device", device, "--out", out.name, "--ids", ",".join(map(str, ids))]
        command += ["--prompt-len", str(prompt), "--from", str(len(ids) - 1), "--threads", str(args.threads)]
        output([*command, "--streams", str(1 if device == "cpu" else test.streams)])
        return list(array.array("f", Path(out.name).read_bytes().split(b"\n", 1)[1]))


def error_from_cpu(test: Test, path: str, args: argparse.Namespace) -> float:
    ours, cpu = (last_logits(test, path, device, args) for device in (args.device, "cpu"))
    error = math.dist(ours, cpu) / math.hypot(*cpu)
    if not error <= MOST_ERROR:
        raise RuntimeError(f"{test.shape} {test.recipe} {test.label()}: the logits are {error:.0%} from the CPU's")
    return error


def time_peer(test: Test, path: str, args: argparse.Namespace) -> float:
    numbers = [test.name[2:], test.depth, test.streams, test.threads or args.threads, args.runs]
    command = [sys.executable, str(ROOT / "scripts/time_llama_cpp.py"), path, test.name[:2], *map(str, numbers)]
    return float(output(shlex.split(args.wrap) + command))


def limit(test: Test, path: str, result: dict[str, Any], args: argparse.Namespace) -> float | None:
    """For generation, the measured bandwidth over a step's bytes. For a prompt, the peak over a token's products."""
    if result["bandwidth_share"]:
        return float(result["tokens_per_s"] / result["bandwidth_share"])
    peak = args.float_peak if test.recipe in FLOAT_RECIPES else args.int8_peak
    if not peak or test.isa or not test.shape.startswith(("llama", "smol")):
        return None
    info = json.loads(output([args.assay, "info", path, "--json", "--device", "reference"]))
    tables = info["vocabulary"] * info["width"] * (2 if test.shape in UNTIED else 1)
    # Of the last layer, a prompt needs only the queries, keys and values.
    last = info["width"] ** 2 * (1 + 2 * info["kv_heads"] / info["heads"])
    weights = (info["parameters"] - tables) * (1 - 1 / info["layers"]) + last
    share = (test.threads or args.threads) / args.threads
    return float(peak * share * 1e9 / (2 * weights))


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def row(test: Test, args: argparse.Namespace) -> list[str]:
    path = model_file(test, args)
    results, peers = [], []
    for _ in range(args.rounds):
        results.append(time_ours(test, path, args))
        if args.peer:
            peers.append(time_peer(test, path, args))
    result = sorted(results, key=lambda result: result["tokens_per_s"])[(len(results) - 1) // 2]
    ours, peer = result["tokens_per_s"], statistics.median(peers) if peers else None
    ratio = ours / peer if peer else None
    reached = ratio if args.device == "cpu" else ours
    target = number(test.target) + (" (missed)" if test.target and reached and reached < test.target else "")
    figures = [
        number(ours),
        number(peer),
        f"{ratio:.2f}" if ratio else "",
        target,
        number(limit(test, path, result, args)),
    ]
    error = [f"{error_from_cpu(test, path, args):.1%}"] if args.device != "cpu" else []
    return [f"{test.shape} {test.recipe.upper()}", test.label(), *figures, *error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", choices=["targets", "sizes", "types", "families"], default="targets")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or metal")
    parser.add_argument("--peer", action="store_true", help="also time llama.cpp (pip install llama-cpp-python)")
    parser.add_argument("--only", default="", help="keep the tests whose line, such as 'llama-1b q4_0 pp512', has this")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--runs", type=int, default=3, help="timed runs in one process")
    parser.add_argument("--rounds", type=int, default=1, help="times that the engines take turns")
    parser.add_argument("--int8-peak", type=float, help="the device's GOP/s, for the limits of quantised prompts")
    parser.add_argument("--float-peak", type=float, help="its GFLOP/s, for those of float prompts")
    parser.add_argument("--wrap", default="", help="a command to time through, such as 'taskset -c 0-7'")
    parser.add_argument("--models", default=ROOT / "target/seeded-models", help="where the model files are kept")
    parser.add_argument("--assay", default=str(ROOT / "target/release/assay"))
    parser.add_argument("--generator", default=str(ROOT / "target/release/examples/seeded_model"))
    args = parser.parse_args()
    if args.peer and args.device != "cpu":
        parser.error("--peer times llama.cpp on the CPU only")
    if min(args.runs, args.rounds) < 1:
        parser.error("--runs and --rounds are at least 1")

    columns = ["assay", "llama.cpp", "Ratio", "Target", "Limit"] + ["From the CPU"] * (args.device != "cpu")
    print(f"| Model | Test | {' | '.join(columns)} |\n|---|---|{'---:|' * len(columns)}")
    failed = False
    for test in suite(args.suite, args.device == "cpu"):
        if args.only.lower() in f"{test.shape} {test.recipe} {test.label()}":
            try:
                print(f"| {' | '.join(row(test, args))} |", flush=True)
            except (RuntimeError, OSError) as error:
                print(f"error: {error}", file=sys.stderr)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
