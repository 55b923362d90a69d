#!/usr/bin/env python3
"""Time each feature through the command line, the server and the library, at a usual size and at ten times that.

    cargo build --release --workspace --bins --examples
    python scripts/feature_table.py [--peer] [--only FEATURE]

It prints seconds, as Markdown, and needs numpy. With --peer, llama.cpp (llama-cpp-python) does the same jobs.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import seeded_model

sys.path.append(str(Path(__file__).parent / "server"))
from serving import ASSAY, ROOT, SMOL, serve

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WORK = ROOT / "target/feature-table"
WIDE_VOCABULARY = 250_000


class Job(NamedTuple):
    feature: str
    size: str
    model: str
    text: str = "Once upon a time"
    turns: tuple[str, ...] = ()
    tokens: int = 1
    penalty: float = 1.0
    schema: dict[str, Any] | None = None


def assay(*arguments: object, text: str = "") -> str:
    command = [ASSAY, *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout.strip()


def quantised(name: str) -> str:
    path = WORK / f"{Path(name).name}.gguf"
    if not path.exists():
        assay("convert", name, "--type", "q4_k_m", "--out", path)
    return str(path)


def wide_model() -> str:
    """One small layer under SmolLM2's tokenizer, with pairs of its tokens added. Its step is nearly all vocabulary."""
    folder = WORK / "wide"
    if not folder.exists():
        source, rng = Path(assay("pull", SMOL)), random.Random(0)
        tokenizer = json.loads((source / "tokenizer.json").read_text())
        vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
        words = [word for word in list(vocabulary)[300:8000] if word.lstrip("Ġ").isalpha()]
        endings = [word for word in words if word[0] != "Ġ"]
        while len(vocabulary) < WIDE_VOCABULARY:
            first, second = rng.choice(words), rng.choice(endings)
            if first + second not in vocabulary:
                vocabulary[first + second] = len(vocabulary)
                merges.append(f"{first} {second}")
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": WIDE_VOCABULARY}
        config = json.loads((source / "config.json").read_text()) | sizes
        matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ["gate", "up", "down"]]
        norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
        tensors = [f"model.embed_tokens.weight F32 {WIDE_VOCABULARY}x32 0 2"]
        tensors += [f"model.layers.0.{name}.weight F32 32x32 0 2" for name in matrices]
        tensors += [f"model.{name}.weight F32 32 1 0" for name in norms]
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        seeded_model.write(folder, config | heads, seeded_model.arrays(tensors))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    return quantised(str(folder))


def jobs() -> Iterator[Job]:
    """Sizes in pairs. The text is this manual, and then this source."""
    paths = [*sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("crates/**/*.rs"))]
    text, small, wide = "".join(path.read_text() for path in paths) * 3, quantised(SMOL), wide_model()
    for times, name, size in [(1, SMOL, "135M"), (10, LARGE, "1.7B")]:
        yield Job("pull", size, name)
        yield Job("convert", size, name)
        yield Job("load", size, quantised(name))
        yield Job("tokenize", f"{400 * times:,} KB", small, text[: 400_000 * times])
        turns = tuple(text[400 * turn :][:400] for turn in range(100 * times + 1))
        yield Job("template", f"{100 * times:,} turns", small, turns=turns)
        yield Job("prompt", f"{2 * times} KB", small, text[: 2000 * times])
        yield Job("perplexity", f"{2 * times} KB", small, text[: 2000 * times])
        yield Job("generate", f"{100 * times:,} tokens", small, tokens=100 * times)
        yield Job("sample", f"{200 * times:,} tokens", wide, tokens=200 * times, penalty=1.1)
        fields = {f"field_{at}": {"type": "string", "maxLength": 60} for at in range(20 * times)}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        yield Job("grammar", f"{20 * times} fields, {100 * times:,} tokens", wide, tokens=100 * times, schema=schema)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextlib.contextmanager
def scratch(job: Job) -> Iterator[Path]:
    """An empty folder, which for a download is also the cache."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        os.environ.update({"HF_HUB_CACHE": folder} if job.feature == "pull" else {})
        yield Path(folder)
    os.environ.clear()
    os.environ.update(before)


def by_command(job: Job, folder: Path) -> float | None:
    """The whole process, with its loading."""
    limit = ["--json-schema", json.dumps(job.schema)] if job.schema else ["--ignore-eos"]
    run = ["run", "--raw", "--draft", "off", "--seed", 1, "-n", job.tokens, "--repeat-penalty", job.penalty, *limit]
    special: dict[str, list[Any]] = {
        "pull": ["pull"],
        "convert": ["convert", "--type", "q4_k_m", "--out", folder / "out.gguf"],
        "tokenize": ["tokenize", "-f", "-"],
        "perplexity": ["perplexity", "-f", "-"],
    }
    return None if job.turns else timed(lambda: assay(*special.get(job.feature, run), job.model, text=job.text))


def messages(job: Job) -> list[Any]:
    return [{"role": ["user", "assistant"][at % 2], "content": turn} for at, turn in enumerate(job.turns)]


def by_server(job: Job, _folder: Path) -> float | None:
    if job.feature in ("pull", "convert"):
        return None
    form = {"response_format": {"type": "json_schema", "json_schema": {"name": "form", "schema": job.schema}}}
    plain = {"prompt": job.text, "max_tokens": job.tokens, "seed": 1, "repeat_penalty": job.penalty}
    special: dict[str, tuple[str, dict[str, Any]]] = {
        "tokenize": ("/tokenize", {"content": job.text}),
        "template": ("/tokenize", {"messages": messages(job)}),
        "perplexity": ("/v1/completions", {"prompt": job.text, "max_tokens": 0, "echo": True, "logprobs": 0}),
    }
    request = special.get(job.feature, ("/v1/completions", plain | (form if job.schema else {"ignore_eos": True})))
    start = time.perf_counter()
    with serve(job.model, "--draft", "off") as server:
        loading = time.perf_counter() - start if job.feature == "load" else 0
        return loading + timed(lambda: server.open(*request).read())


def by_library(job: Job, _folder: Path) -> float | None:
    if job.feature == "convert":
        return None
    example = ROOT / "target/release/examples/timed"
    return float(
        subprocess.run(example, input=json.dumps(job._asdict()).encode(), capture_output=True, check=True).stdout
    )


def by_peer(job: Job, folder: Path) -> float | None:
    """Its converter needs PyTorch, so it quantises a file that is already GGUF."""
    import llama_cpp
    import peer

    if job.feature in ("pull", "template"):
        return None
    if job.feature == "convert":
        assay("convert", job.model, "--type", "bf16", "--out", folder / "bf16.gguf")
        return timed(lambda: peer.quantize(folder / "bf16.gguf", "q4_k_m", folder / "out.gguf"))
    start, scores = time.perf_counter(), job.feature == "perplexity"
    threads: dict[str, Any] = {"n_threads": peer.THREADS, "n_threads_batch": peer.THREADS}
    model = llama_cpp.Llama(job.model, n_ctx=8192, logits_all=scores, flash_attn=True, verbose=False, seed=1, **threads)
    start = start if job.feature == "load" else time.perf_counter()
    ids = model.tokenize(job.text.encode())
    if scores:
        model.eval(ids)
    elif job.feature != "tokenize":
        grammar = llama_cpp.LlamaGrammar.from_json_schema(json.dumps(job.schema)) if job.schema else None
        for _ in zip(range(job.tokens), model.generate(ids, repeat_penalty=job.penalty, grammar=grammar), strict=False):
            pass
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", action="store_true", help="also time llama.cpp")
    parser.add_argument("--only", nargs="+", help="features to keep")
    args = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    ways = {"Command": by_command, "Server": by_server, "Library": by_library}
    ways |= {"llama.cpp": by_peer} if args.peer else {}
    print(f"| Feature | Size | {' | '.join(ways)} |\n|---|---|{'---:|' * len(ways)}")
    for job in sorted(jobs(), key=lambda job: job.feature):
        if not args.only or job.feature in args.only:
            cells = []
            for way in ways.values():
                with scratch(job) as folder:
                    seconds = way(job, folder)
                cells.append("" if seconds is None else f"{seconds:.3g}")
            print(f"| {job.feature} | {job.size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
