"""Start an engine for the described card, up to the point where it would allocate its KV cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import vllm

from ..releases import engine_api
from ..weights.loading import Finished, FullSizeLoad, release_modules
from ..weights.quantized import QuantizedLoad
from ..weights.tracking import KernelSkipper, NeedsValues
from . import ranks
from .device import without_kernels

# The search for the least memory that the release accepts: its range, and how close it comes.
MOST_BYTES, PRECISION = 2**44, 2**22
GIB = 2**30
# CUDA's context and its libraries' workspaces, and as much again for talking to other cards.
CONTEXT_BYTES = GIB
# Sampling keeps about this many float32 copies of a batch's logits.
LOGIT_COPIES = 10
# A layer's live values for one token, as multiples of its widest projection and of the model's width.
PROJECTION_COPIES, STATE_COPIES = 1.5, 4


class _Accepted(BaseException):
    """The release is content with the memory, and would now allocate it."""


class CardLoad(QuantizedLoad):
    """Only the load of a quantized checkpoint, on one card of any size."""

    def run(self, adapter: Any = None) -> CardLoad:
        ranks.play_rank(0)
        with without_kernels():
            super().run(adapter)
        return self

    def _ask_about(self, path: str) -> None:
        with without_kernels():
            super()._ask_about(path)


class Rehearsal(FullSizeLoad):
    """One rank's start. `facts` has what the release chose, and fills up even if it then refuses."""

    def __init__(self, folder: Any, rank: int = 0, **options: Any) -> None:
        # Offloading would really copy the weights.
        self._offloaded = int(options.pop("cpu_offload_gb", 0) * GIB)
        super().__init__(folder, **options)
        self.rank = rank
        self.facts: dict[str, Any] = {}
        # What stopped the step that arranges the weights for the kernels, if anything did.
        self.unarranged: Exception | None = None
        self.config: Any = None
        self._room = 0

    def run(self, adapter: Any = None) -> Rehearsal:
        """Raises what the release raises. At the stage "cache", that is about memory."""
        ranks.play_rank(self.rank)
        with without_kernels():
            super().run(adapter)
        return self

    def whatever_its_size(self) -> Rehearsal:
        """As `run`, but a lack of memory is no error."""
        try:
            return self.run()
        except ValueError:
            if self.stage != "cache":
                raise
        return self

    def _watch(self) -> None:
        super()._watch()
        self._wrap(vllm.EngineArgs, "create_engine_config", self._configure)
        for module in release_modules("v1.engine.core", "engine.llm_engine"):
            for engine in filter(None, map(vars(module).get, ("EngineCore", "LLMEngine"))):
                if "_initialize_kv_caches" in vars(engine):
                    self._wrap(engine, "_initialize_kv_caches", self._size_cache)
        for module in release_modules("v1.worker.gpu_worker", "worker.worker"):
            replacements: dict[str, Callable[..., Any]] = {
                "determine_available_memory": lambda *given: self._room,
                "determine_num_available_blocks": self._count_blocks,
                "initialize_from_config": _accept,
                "_init_cache_engine": _accept,
            }
            for name in replacements.keys() & vars(module.Worker).keys():
                self._wrap(module.Worker, name, replacements[name])
        for module in release_modules("executor.gpu_executor"):
            self._wrap(module.GPUExecutor, "_init_executor", _start_one_worker)

    def _configure(self, create: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Defaults are those of `vllm serve`, and this process is the only worker."""
        call = inspect.signature(create).bind(*given, **named)
        if "usage_context" in call.signature.parameters:
            from vllm.usage.usage_lib import UsageContext

            call.arguments["usage_context"] = UsageContext.OPENAI_API_SERVER
        self.config = config = create(*call.args, **call.kwargs)
        has_uni = any(release_modules("executor.uniproc_executor", "v1.executor.uniproc_executor"))
        if config.parallel_config.world_size > 1:
            config.parallel_config.distributed_executor_backend = "uni" if has_uni else None
        self._note_choices()
        return config

    def _note_choices(self) -> None:
        model = self.config.model_config
        self.facts.update(
            dtype=str(model.dtype).removeprefix("torch."),
            quantization=model.quantization,
            max_model_len=model.max_model_len,
            cards=self.facts.get("cards") or self.config.parallel_config.world_size,
        )

    def _loaded(self) -> None:
        self.stage = "engine"
        self.facts["weights"] = max(weight_bytes(self.model) - self._offloaded, 0)

    def _arrange(self, arrange: Callable[..., Any], *given: Any, **named: Any) -> None:
        """This is where a release quantizes as it loads, so it decides the size of the weights."""
        self._tracking.close()
        self.facts["weights_as_loaded"] = weight_bytes(self.model) - self._offloaded
        self.note_parameters()
        try:
            with KernelSkipper():
                arrange(*given, **named)
        except Exception as error:
            self.unarranged = error

    def _note_engine(self, engine: Any) -> None:
        if "weights" not in self.facts:
            raise NeedsValues("the model came through a loader that was not watched")
        self.facts.update(engine_api.choices(engine, self.model.modules()))
        self.facts["margin"] = activation_bytes(self.model, self.config)

    def _started(self, llm: Any) -> None:
        """The first engine gives a pooling model no cache, and sets no limit on its memory."""
        self._note_engine(llm.llm_engine)
        self.stage, whole = "cache", torch.cuda.mem_get_info()[1]
        self.facts.update(share=1, budget=whole, cache=0, fixed_cache=None)
        if self.facts["weights"] > whole:
            raise ValueError("The weights are larger than the card.")

    def _size_cache(self, size: Callable[..., Any], engine: Any, *given: Any) -> None:
        """The release's own code judges the memory, and says by its answers how much it needs."""
        cache, model = self.config.cache_config, self.config.model_config
        self._note_engine(engine)
        if self.facts["engine"] == "V1":  # It plans for the stages that answer, and one does.
            self.config.parallel_config.pipeline_parallel_size = 1
        length = model.max_model_len

        def refusal(room: int) -> ValueError | None:
            self._room, model.max_model_len = room, length
            try:
                size(engine, *given)
            except _Accepted:
                return None
            except ValueError as error:
                return error
            raise NotImplementedError("the engine allocated its cache unseen")

        if error := refusal(MOST_BYTES):
            raise error
        self.stage = "cache"
        share = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
        budget = int(torch.cuda.mem_get_info()[1] * share)
        self.facts.update(share=share, budget=budget)
        too_little, enough = 0, MOST_BYTES
        while enough - too_little > max(PRECISION, enough // 1000):
            middle = (too_little + enough) // 2
            too_little, enough = (middle, enough) if refusal(middle) else (too_little, middle)
        fixed = getattr(cache, "kv_cache_memory_bytes", None)
        if fixed:  # The cache then has the whole card beside the weights, whatever the share.
            budget = self.facts["budget"] = torch.cuda.mem_get_info()[1]
        self.facts.update(cache=enough, fixed_cache=fixed)
        room = budget - self.facts["weights"]
        error = refusal(fixed if fixed and fixed <= room else room * (not fixed))
        self._note_choices()
        raise error or Finished

    def _count_blocks(self, real: Any, worker: Any) -> tuple[int, int]:
        size = worker.get_cache_block_size_bytes()
        return max(self._room // size, 0) if size else 0, 0


def _accept(*given: Any, **named: Any) -> None:
    raise _Accepted


def _start_one_worker(start: Callable[..., Any], executor: Any) -> None:
    """The first executors refuse to be one rank of several."""
    parallel = executor.parallel_config
    create, count = executor._create_worker, parallel.world_size

    def create_worker() -> Any:
        parallel.world_size = count
        return create()

    parallel.world_size = 1
    with mock.patch.object(executor, "_create_worker", create_worker):
        start(executor)


def weight_bytes(model: Any) -> int:
    """Tensors that share their storage, as tied embeddings do, count once."""
    storages = [t.untyped_storage() for t in (*model.parameters(), *model.buffers())]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def activation_bytes(model: Any, config: Any) -> int:
    """An estimate of what vLLM would measure by running its largest batch."""
    scheduler, settings = config.scheduler_config, config.model_config
    widest = max(
        (
            getattr(layer, "output_size_per_partition", 0)
            for layer in model.modules()
            if hasattr(layer, "gather_output")
        ),
        default=0,
    )
    values = PROJECTION_COPIES * widest + STATE_COPIES * settings.get_hidden_size()
    forward = scheduler.max_num_batched_tokens * values * settings.dtype.itemsize
    sampling = 0
    if hasattr(model, "compute_logits") and getattr(settings, "runner_type", "") != "pooling":
        sampling = scheduler.max_num_seqs * settings.get_vocab_size() * 4 * LOGIT_COPIES
    contexts = 1 if config.parallel_config.world_size == 1 else 2
    return int(max(forward, sampling)) + contexts * CONTEXT_BYTES
