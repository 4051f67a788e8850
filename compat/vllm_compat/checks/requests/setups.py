"""Choose the model and the flags of the server to which each request goes."""

import dataclasses
import json
import re
from typing import Any

from vllm_compat.checks.context import Context
from vllm_compat.checks.serve.carrying import CARRIED, ELSEWHERE
from vllm_compat.checks.serve.review import review
from vllm_compat.core.errors import Untested
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.models import Model, label_names
from vllm_compat.inputs.requests import bodies
from vllm_compat.inputs.requests.curl import UNSET
from vllm_compat.inputs.requests.fields import endpoint_of
from vllm_compat.inputs.requests.reading import HttpRequest
from vllm_compat.inputs.server_options import as_name
from vllm_compat.matrix.cells import Cell
from ..flags import flag_words
from .server import Setup

# The options that bear on a request. None names code, a file or an address.
OF_THE_MODEL = re.findall(
    r"\w+",
    """task runner convert max_model_len hf_overrides rope_scaling tokenizer_mode pooler_config
    override_pooler_config limit_mm_per_prompt mm_processor_kwargs""",
)
OF_THE_ROUTES = re.findall(
    r"\w+",
    """enable_auto_tool_choice tool_call_parser reasoning_parser enable_reasoning response_role
    exclude_tools_when_tool_choice_none chat_template_content_format default_chat_template_kwargs
    trust_request_chat_template max_logprobs logprobs_mode return_tokens_as_token_ids
    enable_prompt_tokens_details enable_force_include_usage scheduling_policy
    guided_decoding_backend structured_outputs_config override_generation_config""",
)
BEARING = (*OF_THE_MODEL, *OF_THE_ROUTES)
ANY_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
VARIABLES = ("VLLM_USE_V1", "VLLM_ENABLE_RESPONSES_API_STORE", "VLLM_MAX_N_SEQUENCES")
# The kind of model that an endpoint needs. Any kind can tokenize.
KINDS = {"embeddings": "embed", "pooling": "embed"}
KINDS |= dict.fromkeys(("classify", "score", "rerank"), "classify")
# Roomy, so that no request is refused for a stand-in's sake.
STAND_INS = {
    "generate": ("LlamaForCausalLM", {}),
    "embed": ("BertModel", {"hidden_size": 12288, "is_matryoshka": True}),
    "classify": ("BertForSequenceClassification", label_names(1)),
}
STAND_IN_LENGTH, STAND_IN_TOKENS = 2**19, 256
# The route of a body that has only an `input`, by the kind of model that it is sent to.
FOR_INPUT = {"generate": "/v1/responses", "classify": "/classify", "token-scores": "/pooling"}


def assign(cell: Cell, outcome: Outcome) -> dict[str, list[HttpRequest]]:
    """Return the requests as they are sent, by kind of stand-in, or under "" for the cell's model."""
    assert cell.requests is not None
    model, groups = cell.model, dict[str, list[HttpRequest]]()
    takes_all = model and is_one_server(cell)
    for request in cell.requests.requests:
        route, body = request.route, bodies.with_own_images(request.body)
        if model and takes_all and request.is_route_guessed and route == "/v1/embeddings":
            route = FOR_INPUT.get(model.kind, route)
        kind = KINDS.get(endpoint_of(route) or "", "generate")
        fits = model and ("token" in route or (kind == "generate") == (model.kind == "generate"))
        kind = "" if fits or takes_all else kind
        unsent = bodies.media_in(body) - (set() if kind else {"image_url"})
        if unsent := unsent | {key for key in ["previous_response_id"] if body.get(key)}:
            hint = "; name its model with --model" * (unsent == {"image_url"})
            outcome.add_gap(
                "unsent", f"Requests with {', '.join(sorted(unsent))} were not sent{hint}."
            )
            continue
        body = _with_few_tokens(body) if kind else body
        groups.setdefault(kind, []).append(dataclasses.replace(request, route=route, body=body))
    return groups


def is_one_server(cell: Cell) -> bool:
    return len(_names(cell)) <= 1


def _names(cell: Cell) -> list[str]:
    named = (r.body.get("model") for r in (cell.requests.requests if cell.requests else ()))
    return list(dict.fromkeys(name for name in named if name and isinstance(name, str)))


def _with_few_tokens(value: Any) -> Any:
    """Bring token ids into a stand-in's vocabulary. They are the numbers in lists, and in keys."""
    if isinstance(value, dict):
        return {
            str(int(key) % STAND_IN_TOKENS) if re.fullmatch("[0-9]{1,9}", key) else key: (
                inner if bodies.RULES.search(key) else _with_few_tokens(inner)
            )
            for key, inner in value.items()
        }
    if isinstance(value, list):
        is_id = [type(item) is int and item > 0 for item in value]
        return [v % STAND_IN_TOKENS if all(is_id) else _with_few_tokens(v) for v in value]
    return value


def setup_for(cell: Cell, kind: str, context: Context, outcome: Outcome) -> Setup:
    """Return the set-up on the cell's release, with a stand-in of this kind or the cell's model."""
    # A deployment whose model is not at hand still has its flags, which are most likely for chat.
    is_deployed = cell.deployment and kind == ("" if cell.model else "generate")
    flags, variables, names = _deployed(cell, context, outcome) if is_deployed else ([], {}, [])
    if not (names and is_one_server(cell)) or _names(cell) == [UNSET]:
        names += _names(cell)
    template = cell.template.variants.get("default") if cell.template and not kind else None
    if kind:
        architecture, config = STAND_INS[kind]
        config = {**config, "max_position_embeddings": STAND_IN_LENGTH}
        model = Model(f"arch:{architecture}", "a stand-in model", None, overrides=config)
    else:
        assert cell.model is not None
        model, options = cell.model, cell.model.options if not cell.deployment else {}
        flags += flag_words({name: value for name, value in options.items() if name in BEARING})
        if cell.deployment and cell.deployment.last("--chat-template") and not template:
            template = ANY_TEMPLATE
            outcome.add_gap("template", "The deployment's template is not at hand.")
    if cell.tool_parser and model.kind == "generate":
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", cell.tool_parser]
    flags += ["--served-model-name", *(name.lstrip("-") or "-" for name in names)] * bool(names)
    return Setup(model, tuple(flags), variables, template, is_stand_in=bool(kind))


def _deployed(
    cell: Cell, context: Context, outcome: Outcome
) -> tuple[list[str], dict[str, str], list[str]]:
    """Return the deployment's flags that bear on requests, its variables, and the names it serves."""
    assert cell.deployment is not None
    reviewed, flags, left = review(cell, context), [], []
    if reviewed.proof is None:
        raise Untested("The release refuses the command, and no rewrite of it was taken.")
    for option in (option for option in reviewed.rewritten if option.flag):
        dest = reviewed.dests.get(option.name)
        is_carried = dest in (BEARING if cell.model else OF_THE_ROUTES)
        if is_carried or (dest == "generation_config" and option.value in ("auto", "vllm")):
            setting = option.setting and {option.flag[2:]: json.loads(option.setting)}
            flags += flag_words(setting) if setting else option.typed
        elif dest not in (*CARRIED, *BEARING) and (dest or as_name(option.name)) not in ELSEWHERE:
            left.append(option.name)
    if left:
        outcome.add_gap("options", f"It was checked without {', '.join(left)}.")
    given = cell.deployment.launch.variables
    variables = {n: given[n].value.text for n in VARIABLES if n in given}
    served, adapters = map(cell.deployment.last, ("--served-model-name", "--lora-modules"))
    # With a default name or an adapter's, the requests are taken at their word.
    names = list(served.values) if served and served.is_known and not adapters else []
    return flags, {n: value for n, value in variables.items() if value.isdigit()}, names
