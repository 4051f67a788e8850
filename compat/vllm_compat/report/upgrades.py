"""The sentences that say which release a repository can move to."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from vllm_compat.core.results import Results


def answers(results: Results, folder: Path = Path()) -> Iterator[str]:
    if not (answer := results.upgrade):
        return
    unchanged, patched = answer["unchanged"], answer["patched"]
    found = [name for names in answer.get("found", {}).values() for name in names]
    yield f"From vLLM {answer['current']}, for {', '.join(found)}:"
    yield f"Newest that works unchanged: {unchanged or 'none of those judged'}."
    yield f"Newest that works with the patch: {patched or 'none of those judged'}."
    for group in answer.get("needs_patch", ()):
        lacks = f"By the recorded table they lack {', '.join(group['lacks'])}." * bool(
            group["lacks"]
        )
        yield f"Not judged: {_span(group['vllm'])}. {lacks or 'They may work unchanged.'}"
    for block in answer.get("later", ()):
        yield f"Against {_span(block['vllm'])}: {block['reason']}"
    yield from (f"Not checked: {gap}" for gap in answer.get("gaps", ()))
    if patched and "+" not in patched:  # A build has no number or image to pin.
        yield f"Pin vllm=={patched}, or the image vllm/vllm-openai:v{patched}."
    if answer.get("patch"):
        yield f"Apply it with: patch -p0 < {shlex.quote(str(folder / answer['patch']))}"


def _span(releases: list[str]) -> str:
    if len(releases) < 4:
        return ", ".join(releases)
    return f"{len(releases)} releases from {releases[0]} to {releases[-1]}"
