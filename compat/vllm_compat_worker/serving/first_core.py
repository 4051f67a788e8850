"""Take the place of the model in vLLM's first engine, which older releases and their pooling use."""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch
from vllm import sequence
from vllm.engine import async_llm_engine

from ..releases.server_api import part
from .script import ModelScript

KV_BLOCKS = 2**16


class ScriptedExecutor(ModelScript):
    """Stands for the executor. The scheduler, the detokenizer and the routes are the release's."""

    uses_ray = False

    def __getattr__(self, name: str) -> Any:
        # The rest of an executor's work is upkeep: caches, health checks, shutting down.
        return lambda *args, **kwargs: asyncio.sleep(0) if name.endswith("_async") else None

    def determine_num_available_blocks(self) -> tuple[int, int]:
        return KV_BLOCKS, 0

    async def execute_model_async(self, work: Any) -> list[Any]:
        groups = work.seq_group_metadata_list
        for group in (group for group in groups if group.is_prompt and group.sampling_params):
            self._apply_rules(group.sampling_params.logits_processors or ())
        with self.keeping_failure():
            if groups and groups[0].pooling_params:
                kind = part("PoolingSequenceGroupOutput", "sequence")
                kind = kind or sequence.EmbeddingSequenceGroupOutput
                values = [self.pooled(group.pooling_params, 1) for group in groups]
                is_bare = kind.__name__.startswith("Embedding")
                pooled = [kind(some if is_bare else torch.tensor(some)) for some in values]
                return [sequence.PoolerOutput(outputs=pooled)]
            step = part("SamplerOutput", "model_executor.layers.sampler")
            return [step(outputs=[self._next_tokens(group) for group in groups])]

    def _apply_rules(self, processors: Iterable[Any]) -> None:
        """Run a request's grammar for one step, since one that fails there ends the engine."""
        size = self.engine.engine.model_config.get_vocab_size()
        taken, self.received = self.received, []  # If one fails, the request was not taken.
        for processor in processors:
            # The real server makes it in one process, and sends it to another.
            cloudpickle.loads(cloudpickle.dumps(processor))([], torch.zeros(size))
        self.received = taken

    def _next_tokens(self, group: Any) -> Any:
        sampling = group.sampling_params
        planned = [*self.write(self.received[-1]), self.engine.engine.get_tokenizer().eos_token_id]

        def scored(token: int, count: int | None) -> dict[int, Any]:
            ranked = enumerate(dict.fromkeys(self.likeliest(token, count or 0)), 1)
            return {other: sequence.Logprob(-float(rank), rank) for rank, other in ranked}

        samples, of_prompt = [], None
        for number, data in group.seq_data.items():
            token = planned[min(data.get_output_len(), len(planned) - 1)]
            sample = sequence.SequenceOutput(number, token, scored(token, sampling.logprobs))
            samples += [sample] * (sampling.n if group.is_prompt else 1)
            if group.is_prompt and sampling.prompt_logprobs is not None:
                of_prompt = [scored(t, sampling.prompt_logprobs) for t in data.prompt_token_ids[1:]]
        return sequence.CompletionSequenceGroupOutput(samples, of_prompt)


@functools.cache
def script_first_engine() -> None:
    """Have every engine use the scripted executor, and tell it of each request."""
    front, engine = async_llm_engine.AsyncLLMEngine, async_llm_engine._AsyncLLMEngine
    front._get_executor_cls = classmethod(lambda *args: ScriptedExecutor)
    real = engine.add_request_async

    async def add_request_async(self: Any, **request: Any) -> None:
        # It turns a grammar into code in place, and may yet refuse the request.
        given = {**request, "params": copy.copy(request["params"])}
        await real(self, **request)
        self.model_executor.received.append(given)

    engine.add_request_async = add_request_async
