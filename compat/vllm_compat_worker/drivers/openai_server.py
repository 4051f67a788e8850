"""`vllm serve` on loopback, asked through the `openai` package."""

from __future__ import annotations

import concurrent.futures
import importlib.metadata
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

PACKAGE = "openai"


def drive(folder: str, model: dict[str, Any], options: dict[str, Any]) -> list[dict[str, Any]]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    answers: concurrent.futures.Future[list[dict[str, Any]]] = concurrent.futures.Future()

    def ask_then_stop() -> None:
        try:
            answers.set_result(ask(f"http://127.0.0.1:{port}", folder, model))
        except Exception as error:
            answers.set_exception(error)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=ask_then_stop, daemon=True).start()
    sys.argv = ["vllm", "serve", folder, "--host=127.0.0.1", f"--port={port}", *model["flags"]]
    commands = importlib.metadata.distribution("vllm").entry_points
    try:
        next(command for command in commands if command.name == "vllm").load()()
    except BaseException:
        if not answers.done():  # Otherwise it is only how this release takes an interrupt.
            raise
    return answers.result(0)


def ask(url: str, name: str, model: dict[str, Any]) -> list[dict[str, Any]]:
    import httpx
    import openai

    direct = httpx.Client(trust_env=False, timeout=None)  # No proxy for loopback.
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct)
    while True:
        try:
            client.models.list()
            break
        except openai.APIConnectionError:
            time.sleep(0.3)

    def post(route: str, **body: Any) -> Any:
        answer = client.post(url + route, body={"model": name, **body}, cast_to=httpx.Response)
        return answer.json()["data"]

    kind, texts, pairs = model["kind"], model["texts"], model["pairs"]
    try:
        if kind == "generate":
            client.completions.create(model=name, prompt=texts, max_tokens=4, temperature=0)
            messages = [{"role": "user", "content": texts[0]}]
            for stream in (False, True) if model["has_template"] else ():
                limits = {"max_tokens": 4, "temperature": 0, "stream": stream}
                list(client.chat.completions.create(model=name, messages=messages, **limits))
            return []
        if kind == "embed":
            values = [d.embedding for d in client.embeddings.create(model=name, input=texts).data]
        elif (
            kind == "classify" and "/classify" in direct.get(f"{url}/openapi.json").json()["paths"]
        ):
            values = [entry["probs"] for entry in post("/classify", input=texts)]
        elif pairs:  # A cross-encoder's own route is the one below.
            values = []
        else:
            values = [entry["data"] for entry in post("/pooling", input=texts)]
        scores = [post("/score", text_1=first, text_2=second)[0] for first, second in pairs]
    except (openai.BadRequestError, openai.NotFoundError) as error:
        raise NotImplementedError(f"The server refuses: {error.message}") from None
    results = [{"text": text, "values": value} for text, value in zip(texts, values)]
    return results + [{"pair": p, "values": [s["score"]]} for p, s in zip(pairs, scores)]
