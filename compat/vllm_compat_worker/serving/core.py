"""Take the place of the process that runs the model, and hand out given tokens."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Callable
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason, async_llm

from ..protocol import Tokens

# How often the event loop may turn while the route takes one chunk.
MAX_TURNS = 1000


class ScriptedCore:
    """Stands for the engine's core. The detokenizer, the parsers and the route are the release's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.resources = types.SimpleNamespace(engine_dead=False, stop_requested=False)
        self.engine_ranks_managed = [0]
        self.engine: Any = None
        # Given the engine's request, it returns the tokens to write.
        self.write: Callable[[Any], Tokens] = lambda request: []
        self.chunk = 0
        # The route would turn our own error into a reply, and the release would get the blame.
        self.failure: Exception | None = None
        self._steps: asyncio.Queue[Any] = asyncio.Queue()

    async def add_request_async(self, request: Any) -> None:
        try:
            self._add(request)
        except Exception as error:
            self.failure = error
            raise

    def _add(self, request: Any) -> None:
        stops = stop_tokens(request)
        end = stops[0]
        tokens = [*self.write(request), end]
        tokens = tokens[: next(n for n, token in enumerate(tokens, 1) if token in stops)]
        size = self.chunk or len(tokens)
        for start in range(0, len(tokens), size):
            step = EngineCoreOutput(request.request_id, tokens[start : start + size])
            if start + size >= len(tokens):
                step.finish_reason = FinishReason.STOP
                step.stop_reason = None if tokens[-1] == end else tokens[-1]
            self._steps.put_nowait(step)

    async def get_output_async(self) -> Any:
        step = await self._steps.get()
        # The engine joins chunks that the route has not taken yet.
        state = self.engine.output_processor.request_states.get(step.request_id)
        for _ in range(MAX_TURNS):
            if state is None or _is_taken(state.queue):
                break
            await asyncio.sleep(0)
        return EngineCoreOutputs(outputs=[step])

    async def abort_requests_async(self, *args: Any, **kwargs: Any) -> None:
        return  # The engine drops the steps of a request that it has ended.

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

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
