"""Find the field for which a server refuses a request, or the flags that it asks for."""

import re
from collections.abc import Iterator

from vllm_compat.checks.shrinking import shrink
from vllm_compat.core.results import Finding
from vllm_compat.inputs.requests import bodies
from vllm_compat.inputs.requests.reading import HttpRequest
from vllm_compat.inputs.server_options import as_name
from vllm_compat_worker.protocol import Exchange, Json
from . import rewriting
from .server import Server
from .setups import BEARING
from .trial import Trial

MAX_SHRINKING, MAX_MESSAGE = 100, 400
TOOL_SWITCH, TOOL_PARSER = "--enable-auto-tool-choice", "--tool-call-parser"
# Any parser lets a request in. This one needs no token of its own, and the fix says how to choose.
ANY_PARSER = "pythonic"


def judge(trial: Trial, request: HttpRequest) -> Json | None:
    """Report each refusal, and return the body that is answered once they are mended, if any is."""
    route, body, server = request.route, request.body, trial.server
    while said := server.send(route, body)["error"]:
        if server.send(route, body)["engine"]:  # The engine took it, and our answer did not suit.
            reason = f"The request on line {request.line} needs a real model's answer to be judged."
            trial.outcome.add_gap("unsent", reason)
            return None
        finding, suspects = report(trial, request, body)
        rests = {name: bodies.without(body, (name,)) for name in suspects}
        enough = [name for name, rest in rests.items() if not server.send(route, rest)["error"]]
        # Leaving out one of several would only strand the others.
        if not (enough or len(suspects) == 1):
            return None
        name = (enough or suspects)[0]
        rewrite = rewriting.rewrite(server, route, body, (name,), said)
        rest = rewrite.body if rewrite else rests[name]
        if finding:
            finding.name = name
            trial.mend(finding, body, (name,), rewrite, rest)
        body = rest
    return body


def report(trial: Trial, request: HttpRequest, body: Json) -> tuple[Finding | None, list[str]]:
    """Report the body's refusal. Return its finding if that is new, and the fields that it takes."""
    route, server = request.route, trial.server
    answer, kept = server.send(route, body), ("model", *bodies.TEXTS)

    def same_refusal(changed: Json) -> Exchange | None:
        again = server.send(route, changed)
        return again if _gist(again) == _gist(answer) else None

    def smaller(larger: Json) -> Iterator[Json]:
        return (bodies.without(larger, (key,)) for key in larger if key not in kept)

    least, _ = shrink(body, answer, smaller, same_refusal, MAX_SHRINKING)
    shown = same_refusal(bodies.shown(least))
    # Some releases add the place in their source, which is a path of this machine.
    said = str((shown or answer)["error"]).partition(' File "')[0][:MAX_MESSAGE]
    if not shown and bodies.quotes(said, body):
        said = "its reason is left out here, since it quotes the request."
    # Of two that are refused together, the one that the release names first.
    suspects = sorted(least.keys() - kept, key=lambda key: (said.find(key) % (len(said) + 1), key))
    if not server.fields(route):
        suspects, said = [], f"{said.rstrip('.')}. For this model it has no {route}."
    message = f"The server answers status {answer['status']}: {said}"
    finding = trial.report(request, "refused", (route, suspects, _gist(answer)), message, "error")
    if finding:
        finding.name = next(iter(suspects), None)
        if shown:
            trial.reproduce(finding, least, 'not answer["error"]')
    return finding, suspects


def flags_wanted(server: Server, request: HttpRequest) -> tuple[str, ...]:
    """Return the switches that the server names as it refuses the request."""
    said = server.send(request.route, request.body)["error"] or ""
    named = [f for f in dict.fromkeys(re.findall(r"--[a-z-]+", said)) if as_name(f) in BEARING]
    named = [flag for flag in named if flag not in server.setup.flags]
    flags = [flag for flag in named if flag in server.switches]
    parser = [TOOL_SWITCH, TOOL_PARSER, ANY_PARSER] * (TOOL_PARSER in named)
    return tuple(dict.fromkeys([*flags, *parser]))


def _gist(answer: Exchange) -> tuple[int, str] | None:
    """Return what stays of a refusal when the body changes, which it may quote."""
    if answer["error"] is None:
        return None
    own_words = re.split(r"'input'|input_value", answer["error"])[0]
    return answer["status"], re.sub(r"\d+", "", own_words)[:200]
