"""Fetch a model's files from the Hugging Face hub."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from .. import cache
from ..errors import HarnessError, UsageError, suggesting
from ..files import digest

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "coreml/*", "runs/*", "checkpoint-*"]


@functools.cache
def small_files(repository: str) -> Path:
    """Everything but the weights."""
    return _snapshot(repository, SMALL_FILES)


def with_weights(repository: str) -> Path:
    folder = _snapshot(repository, [*SMALL_FILES, "model*.safetensors"])
    if any(folder.glob("*.safetensors")):
        return folder
    return _snapshot(repository, [*SMALL_FILES, "*.safetensors", "pytorch_model*.bin"])


def tensor_shapes(repository: str, revision: str) -> dict[str, list[int]]:
    """Reads only the headers, by range."""
    from huggingface_hub import errors, get_safetensors_metadata

    key = f"tensors-{digest(repository, revision)}"
    shapes: dict[str, list[int]] | None = cache.load("index", key)
    if shapes is None:
        try:
            files = list(
                get_safetensors_metadata(repository, revision=revision).files_metadata.values()
            )
        except errors.NotASafetensorsRepoError:
            files = []
        except Exception as error:
            cause = type(error).__name__
            raise HarnessError(
                f"Cannot read the tensor names of {repository!r} ({cause})."
            ) from None
        shapes = {name: info.shape for file in files for name, info in file.tensors.items()}
        cache.store("index", key, shapes)
    return shapes


def _snapshot(repository: str, patterns: list[str]) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        options = {"allow_patterns": patterns, "ignore_patterns": OTHER_FORMATS}
        return Path(huggingface_hub.snapshot_download(repository, **options))  # type: ignore[call-overload]
    except errors.GatedRepoError:
        raise UsageError(
            f"The model {repository!r} is gated; accept its terms and log in with `hf auth login`."
        ) from None
    except errors.HFValidationError:
        raise _unknown(repository, "is neither a folder nor a valid hub id") from None
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        answers = [getattr(e, "response", None) for e in (error, error.__cause__)]
        status = next((answer.status_code for answer in answers if answer is not None), None)
        if status in (401, 403, 404):
            problem = "is neither a folder nor a model that the hub gives you access to"
            raise _unknown(repository, problem) from None
        cause = f"HTTP {status}" if status else type(error).__name__
        raise HarnessError(f"Cannot fetch {repository!r} from the hub ({cause}).") from None


def _unknown(repository: str, problem: str) -> UsageError:
    from huggingface_hub.constants import HF_HUB_CACHE

    cached = Path(HF_HUB_CACHE).glob("models--*/snapshots")
    known = [path.parent.name.removeprefix("models--").replace("--", "/") for path in cached]
    known += [str(path.parent) for path in Path(repository).parent.glob("*/config.json")]
    return suggesting(f"The model {repository!r} {problem}", repository, set(known) - {repository})
