"""What a checkpoint's files call for, as transformers reads them in a worker without vLLM."""

import functools
import json
import tempfile
from pathlib import Path

import psutil

from vllm_compat.checks.context import Context
from vllm_compat.checks.tools.writing import Writer
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.models import WEIGHT_SUFFIXES, Model, merged
from vllm_compat.inputs.sentence_models import is_sentence_model
from vllm_compat.runtime.environments.environment import inspect_interpreter
from vllm_compat.runtime.environments.overlay import bare_environment, build_overlay
from vllm_compat.runtime.index import selection
from vllm_compat.runtime.workers import NO_ENGINE, Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import TOKENIZER, Answer, Call, Json, Reference, Tokens

# Half-precision weights take twice their size in float32, and once more while they are read.
MEMORY_PER_BYTE = 3


class Checkpoint:
    def __init__(self, model: Model, context: Context) -> None:
        self.model, self.trust = model, context.settings.trust_remote_code
        python = context.settings.python
        base = inspect_interpreter(python, needs_vllm=False) if python else bare_environment()
        wanted = ["jinja2", "numpy", "protobuf", "sentencepiece", "tiktoken", "transformers"]
        if model.real_weights:
            wanted += ["torch", *["peft"] * bool(model.own_adapter)]
            wanted += ["sentence-transformers"] * is_sentence_model(model)
        wanted = [name for name in wanted if name not in base.packages]
        if "transformers" in wanted:
            wanted.append(f"transformers=={selection.select('transformers', ['latest'])[0]}")
            context.say(
                "Setting transformers up" + ", with torch (gigabytes)" * ("torch" in wanted)
            )
        overlay = build_overlay(base, wanted, None, is_large=True) if wanted else None
        self.worker = Worker(base, NO_ENGINE, overlay)
        self._job = self.worker.start_job(max(context.settings.timeout, 600), uses_vllm=False)

    def call(self, call: Call[Answer]) -> Answer:
        return self._job.call(call)

    @functools.cached_property
    def folder(self) -> Path:
        """The small files, with an adapter's tokenizer left out, as newer releases do."""
        return self._copy(self.model.small_files)

    @functools.cached_property
    def tokenizer(self) -> protocol.TokenizerFacts:
        if not self.model.has_tokenizer:
            raise Untested("The checkpoint has no tokenizer.")
        self.call(protocol.open_tokenizer(self.folder, self.trust))
        return self.call(protocol.describe_tokenizer(TOKENIZER))

    @property
    def template(self) -> str | None:
        # A processor's template comes before the tokenizer's.
        own = self.model.optional_json("chat_template.json").get("chat_template")
        found = own or self.tokenizer["template"]
        return found.get("default") if isinstance(found, dict) else found

    def render(self, request: Json, template: str | None = None) -> str:
        call = protocol.render_with_transformers(TOKENIZER, request, template or self.template)
        return self.call(call)["text"]

    def writer(self, with_tools: bool) -> Writer | None:
        found = self.tokenizer["template"]
        named = found.get("tool_use") if with_tools and isinstance(found, dict) else None
        source = named or self.template
        return Writer(source, self.render, with_tools) if source else None

    def readings(self, text: str, with_ends: bool) -> list[Tokens | None]:
        """Return the ids of transformers and of tokenizer.json. Either may be the author's."""
        calls = [protocol.read_with_transformers(self.folder, self.trust, True, [text])]
        if self.tokenizer and self.model.has("tokenizer.json"):
            calls.append(protocol.read_with_file(self.folder, "tokenizer.json", [text]))
        return [one["whole"] if with_ends else one["ids"] for (one,) in map(self.call, calls)]

    def weights(self, config: Json | None = None) -> Path:
        """Return a folder with the real weights, and these changes to the config."""
        source = self.model.folder_with_weights()
        files = {p.relative_to(source).as_posix(): p for p in source.rglob("*") if p.is_file()}
        size = sum(
            p.stat().st_size
            for n, p in files.items()
            if n.endswith(WEIGHT_SUFFIXES) and "/" not in n
        )
        if self.model.is_quantized:
            raise Untested(
                "transformers is no reference for a quantized checkpoint; use --against."
            )
        if size * MEMORY_PER_BYTE > psutil.virtual_memory().total:
            raise Untested("This machine's memory is too small for the weights; use --against.")
        folder = self._copy({**files, **self.model.small_files})
        (folder / "config.json").unlink()
        (folder / "config.json").write_text(json.dumps(merged(self.model.config, config or {})))
        return folder

    def reference(self, kind: str, config: Json | None = None, adapter: bool = True) -> Reference:
        own = self.model.own_adapter if adapter else None
        return {
            "folder": self.weights(config),
            "model_class": self.call(protocol.find_class(self.model.config, self.trust)) or kind,
            "dtype": "float32",
            "trust": self.trust,
            "untied": False,
            "adapter": own.folder_with_weights() if own else None,
        }

    def _copy(self, files: dict[str, Path]) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.worker.scratch))
        for name, path in files.items():
            if self.trust or not name.endswith(".py"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).symlink_to(path.absolute())
        return folder
