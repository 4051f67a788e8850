"""Read a reply with the `openai` package, as an agent does."""

from __future__ import annotations

from typing import Any

import openai

from ..protocol import Json
from ..releases.chat_api import SERVED_NAME
from .exchanges import joined_reply

MAX_ERROR = 300


async def read_reply(client: Any, request: Json, stream: bool) -> Json:
    pieces, problem = [], None
    rest = {key: value for key, value in request.items() if key != "messages"}
    try:
        answer = await client.chat.completions.create(
            model=SERVED_NAME, messages=request["messages"], stream=stream, extra_body=rest
        )
        pieces = [chunk async for chunk in answer] if stream else [answer]
    except openai.APIError as error:
        said = error.body.get("message") if isinstance(error.body, dict) else None
        status = getattr(error, "status_code", None)
        where = f"status {status}" if status else "in the stream"
        problem = " ".join(f"{where}: {said or error.message}".split())[:MAX_ERROR]
    return {**joined_reply([piece.to_dict(warnings=False) for piece in pieces]), "error": problem}
