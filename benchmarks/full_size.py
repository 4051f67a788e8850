"""Time the load cell of a 70B checkpoint against a small one's, and measure its memory.

python benchmarks/full_size.py --vllm 0.8.5 --vllm latest
"""

from __future__ import annotations

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from vllm_compat.inputs import hub
from vllm_compat.runtime.index import selection
from vllm_compat_worker.weights.hollow import write_safetensors

# Layers, width, inner width, heads, key heads, vocabulary.
SMALL = 3, 256, 512, 2, 1, 49152
LARGE = 80, 8192, 28672, 64, 8, 128256
HEAD_SIZE = 128
NARROW = "model.layers.61.mlp.down_proj.weight"


def write_llama(folder: Path, sizes: tuple[int, ...], narrow: str | None = None) -> Path:
    """Its weight file is sparse: only the header takes disk."""
    layers, width, inner, heads, key_heads, vocabulary = sizes
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(
            hub.find("HuggingFaceTB/SmolLM2-135M-Instruct").folder() / name, folder / name
        )
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "transformers_version": "4.43.0",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
    }
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [key_heads * HEAD_SIZE, width],
        "self_attn.v_proj": [key_heads * HEAD_SIZE, width],
        "self_attn.o_proj": [width, width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    shapes = {
        f"model.layers.{n}.{name}.weight": layer[name] for n in range(layers) for name in layer
    }
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = [vocabulary, width]
    shapes["model.norm.weight"] = [width]
    if narrow:
        shapes[narrow] = [width, inner // 2]
    write_safetensors(folder / "model.safetensors", {n: ("BF16", s) for n, s in shapes.items()})
    return folder


def tree_memory(process: psutil.Process) -> int:
    """A page that forked processes share counts once."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def run(folder: Path, release: str, status: str) -> tuple[float, float]:
    """The whole command's seconds, and the peak memory of all its processes in GB."""
    out = folder.with_name("out")
    command = [
        sys.executable,
        "-m",
        "vllm_compat",
        "run",
        "--model",
        str(folder),
        "--vllm",
        release,
    ]
    command += ["--check", "load", "--device", "cpu", "--fresh", "--out", str(out)]
    started, peak = time.monotonic(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, tree_memory(process))
        time.sleep(0.1)
    (cell,) = json.loads((out / "results.json").read_text())["cells"]
    if cell["status"] != status:
        sys.exit(f"{cell['id']}: {cell['reason']}")
    return time.monotonic() - started, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", action="append", required=True)
    releases = selection.select("vllm", parser.parse_args().vllm)
    print(
        "| vLLM | checkpoint | time | times the small one's | peak memory |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        small = write_llama(Path(scratch, "small"), SMALL)
        cases = {
            "small": (small, "pass"),
            "70B": (write_llama(Path(scratch, "large"), LARGE), "pass"),
            "70B, one wrong shape": (write_llama(Path(scratch, "narrow"), LARGE, NARROW), "fail"),
        }
        for release in releases:
            run(small, release, "pass")  # Installs the release, and compiles its bytecode.
            costs = {name: run(folder, release, status) for name, (folder, status) in cases.items()}
            for name, (seconds, memory) in costs.items():
                ratio = seconds / costs["small"][0]
                print(f"| {release} | {name} | {seconds:.1f} s | {ratio:.2f} | {memory:.2f} GB |")


if __name__ == "__main__":
    main()
