"""Take the place of the process that runs the model, and hand out given tokens."""

from __future__ import annotations

import asyncio
import types
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1 import outputs
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason, async_llm

from ..protocol import Tokens
from .script import ModelScript

# How often the event loop may turn while the route takes one chunk.
MAX_TURNS = 1000


class ScriptedCore(ModelScript):
    """Stands for the engine's core. The detokenizer, the parsers and the route are the release's."""

    tasks: tuple[str, ...] = ("generate",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.resources = types.SimpleNamespace(engine_dead=False, stop_requested=False)
        self.engine_ranks_managed = [0]
        self.chunk = 0
        self._steps: asyncio.Queue[Any] = asyncio.Queue()

    async def add_request_async(self, request: Any) -> None:
        self.received.append(request)
        with self.keeping_failure():
            if request.sampling_params:
                self._generate(request)
            else:
                step = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.STOP)
                values = self.pooled(request.pooling_params, len(request.prompt_token_ids))
                step.pooling_output = torch.tensor(values)
                self._steps.put_nowait(EngineCoreOutputs(outputs=[step]))

    def _generate(self, request: Any) -> None:
        sampling, stops = request.sampling_params, stop_tokens(request)
        end = stops[0] or 0
        tokens = [*self.write(request), end]
        tokens = tokens[: next(n for n, token in enumerate(tokens, 1) if token in (end, *stops))]
        is_cut = len(tokens) > (sampling.max_tokens or len(tokens))
        tokens = tokens[: sampling.max_tokens]
        size = self.chunk or len(tokens)
        for start in range(0, len(tokens), size):
            step = EngineCoreOutput(request.request_id, tokens[start : start + size])
            batch = EngineCoreOutputs(outputs=[step])
            if sampling.logprobs is not None:
                scored = self._scored(step.new_token_ids, sampling.logprobs)
                if hasattr(batch, "packed_logprobs"):
                    batch.packed_logprobs = scored.tolists([0])
                else:
                    step.new_logprobs = scored.tolists()
            if sampling.prompt_logprobs is not None and not start:
                prompt = list(map(int, request.prompt_token_ids[1:]))
                step.new_prompt_logprobs_tensors = self._scored(prompt, sampling.prompt_logprobs)
            if start + size >= len(tokens):
                step.finish_reason = FinishReason.LENGTH if is_cut else FinishReason.STOP
                step.stop_reason = None if is_cut or tokens[-1] == end else tokens[-1]
            self._steps.put_nowait(batch)

    def _scored(self, tokens: Tokens, count: int) -> Any:
        rows = [self.likeliest(token, max(count, 0)) for token in tokens]
        ids = torch.tensor(rows, dtype=torch.int32).reshape(len(tokens), max(count, 0) + 1)
        return outputs.LogprobsTensors(ids, -torch.ones(ids.shape), torch.ones_like(ids[:, 0]))

    async def get_output_async(self) -> Any:
        batch = await self._steps.get()
        # The engine joins chunks that the route has not taken yet.
        state = self.engine.output_processor.request_states.get(batch.outputs[0].request_id)
        for _ in range(MAX_TURNS):
            if state is None or _is_taken(state.queue):
                break
            await asyncio.sleep(0)
        return batch

    async def abort_requests_async(self, *args: Any, **kwargs: Any) -> None:
        return  # The engine drops the steps of a request that it has ended.

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return self.tasks

    async def reset_mm_cache_async(self) -> None:
        return

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        return


def stop_tokens(request: Any) -> Tokens:
    """Return the tokens that end the request, the end-of-sequence token first."""
    sampling, end = request.sampling_params, getattr(request, "eos_token_id", None)
    return [sampling.eos_token_id if end is None else end, *(sampling.stop_token_ids or ())]


def _is_taken(queue: Any) -> bool:
    return bool(queue.empty() if isinstance(queue, asyncio.Queue) else queue.output is None)


def script_every_engine() -> None:
    maker = types.SimpleNamespace(make_async_mp_client=ScriptedCore, make_client=ScriptedCore)
    vars(async_llm).update(AsyncMPClient=ScriptedCore, EngineCoreClient=maker)
    # A release may refuse V1 for this machine's sake, though no model runs on it.
    type(current_platform).supports_v1 = classmethod(lambda *args, **kwargs: True)
