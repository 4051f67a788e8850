"""Reproductions that render one conversation."""

from __future__ import annotations

from pathlib import Path

from ..templates.faults import Fault
from ..templates.renderer import RENDER_BYTES, Renderer
from ..templates.survey import Survey
from ..templates.tokens import stop_ids
from .engine_scripts import COPY_MODEL, NEW_FOLDER
from .script import Script, ending_in, literal, worker_function, worker_module

# What must hold once the fault is gone, and what the script says while it does not.
ASSERTIONS = {
    "template.lost": ("{sign!r} in prompt.lower()", "the text is missing from the prompt"),
    "template.garbled": ("{sign!r} not in prompt", "the text is garbled in the prompt"),
    "template.doubled-bos": (
        "encode(prompt)[:2] != [tokenizer.bos_token_id] * 2",
        "the prompt starts with two BOS tokens",
    ),
    "template.unknown-marker": (
        "{sign!r} not in prompt or len(encode({sign!r})) == 1",
        "the turn marker is not one token",
    ),
    "template.no-stop": (
        "{sign!r} not in prompt or encode({sign!r})[-1] in stops",
        "generation does not stop at the end of a turn",
    ),
    "template.missing": (
        "template or tokenizer.chat_template",
        "the tokenizer has no chat template",
    ),
    "template.conflict": (
        'separate.strip() == settings["chat_template"].strip()',
        "the two templates differ",
    ),
}
WITH_TRANSFORMERS = """\
prompt = tokenizer.apply_chat_template(
    request["messages"], chat_template=template, tokenize=False,{more}
    add_generation_prompt=request.get("add_generation_prompt", True), **request.get("chat_template_kwargs", {{}}))
"""
WITH_LLM_CHAT = """\
try:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
except ImportError:
    from vllm.entrypoints.openai.protocol import ChatCompletionRequest
request = ChatCompletionRequest(model="model", **request)
llm = vllm.LLM(str(folder), load_format="dummy", dtype="float32", enforce_eager=True{trust})
prompt = tokenizer.decode(llm.chat(
    request.messages, vllm.SamplingParams(max_tokens=1), chat_template=template,
    tools=request.tools and [tool.model_dump() for tool in request.tools],
    add_generation_prompt=request.add_generation_prompt,{more}
)[0].prompt_token_ids)
"""
# Before `LLM.chat` took tools, the server's handler was the only chat path.
WITH_HANDLER = (
    "prompt = tokenizer.decode(ChatHandler(str(folder), {trust}).token_ids(request, template))\n"
)
SMALL_CONFIG = """\
transformers.LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size={vocabulary}, hidden_size=64,
    intermediate_size=64, num_attention_heads=1, num_hidden_layers=1, max_position_embeddings=8192).save_pretrained(folder)
"""


def error_of(fault: Fault) -> str:
    return fault.crash.summary if fault.crash else f"AssertionError: {ASSERTIONS[fault.code][1]}"


def for_fault(survey: Survey, fault: Fault) -> Script:
    renderer = survey.renderer
    is_missing = fault.code == "template.missing"
    uses_own_files = renderer.subject.model.has_tokenizer and _needs_tokenizer(survey, fault)
    template = survey.template_for(fault.shown_by)
    if template is None and not uses_own_files:
        template = survey.variants.get(
            "tool_use" if "tools" in fault.shown_by else "default"
        ) or survey.variants.get("default")
    trust = f", trust_remote_code={renderer.subject.trust}" if uses_own_files else ""
    copies = _own_files(renderer) if uses_own_files else _unread_templates(survey, is_missing)
    setup = NEW_FOLDER + ("" if uses_own_files else "save_byte_tokenizer(folder)\n")
    setup += COPY_MODEL if copies else ""
    setup += f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{trust})\n"
    data = f"template = {literal(template)}\n" + (
        "" if is_missing else f"request = {literal(fault.shown_by)}\n"
    )
    helpers = [] if uses_own_files else [worker_function("plain", "save_byte_tokenizer")]
    code = (
        ""
        if is_missing
        else _rendering(renderer, fault, uses_own_files, helpers) + "print(prompt)\n"
    )
    script = Script.in_environment(
        renderer.job.worker.environment,
        *helpers,
        data,
        setup,
        ending_in(fault.crash, code + _assertion(renderer, fault)),
    )
    script.copies = copies
    return script


def for_conflict(renderer: Renderer) -> Script:
    code = """\
folder = Path(__file__).with_name("model")
separate = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
settings = json.loads((folder / "tokenizer_config.json").read_bytes())
"""
    script = Script(
        ["dependencies = []"], code + _assertion(renderer, Fault("template.conflict", ""))
    )
    wanted = ("model/chat_template.jinja", "model/tokenizer_config.json")
    script.copies = {name: path for name, path in _own_files(renderer).items() if name in wanted}
    return script


def _needs_tokenizer(survey: Survey, fault: Fault) -> bool:
    if not survey.variants or fault not in survey.witnesses:
        return True
    lines = survey.source.splitlines()
    return fault.line is not None and fault.line <= len(lines) and "_token" in lines[fault.line - 1]


def _own_files(renderer: Renderer) -> dict[str, Path]:
    return {f"model/{name}": path for name, path in renderer.subject.model.small_files.items()}


def _unread_templates(survey: Survey, is_missing: bool) -> dict[str, Path]:
    """The model's template files, where this transformers is too old to find them."""
    files = _own_files(survey.renderer) if is_missing and survey.is_own else {}
    return {name: path for name, path in files.items() if name.endswith(".jinja")}


def _rendering(renderer: Renderer, fault: Fault, uses_own_files: bool, helpers: list[str]) -> str:
    request = fault.shown_by
    if renderer.via == "transformers" or fault.code == "template.runaway":
        limit = ""
        if fault.code == "template.runaway":
            limit = f"import resource\nresource.setrlimit(resource.RLIMIT_DATA, ({2 * RENDER_BYTES},) * 2)\n"
        code = WITH_TRANSFORMERS.format(
            more=' tools=request["tools"],' if "tools" in request else ""
        )
        return (
            limit
            + code
            + ('assert len(prompt) < 10**6, "the prompt is enormous"\n' if limit else "")
        )
    trust = uses_own_files and renderer.subject.trust
    code = SMALL_CONFIG.format(vocabulary="len(tokenizer)")
    if renderer.offline_chat_has_tools:
        more = (
            " chat_template_kwargs=request.chat_template_kwargs,"
            if "chat_template_kwargs" in request
            else ""
        )
        if renderer.content_format != "auto":
            more += f" chat_template_content_format={renderer.content_format!r},"
        trusting = ", trust_remote_code=True" if trust else ""
        return code + WITH_LLM_CHAT.format(trust=trusting, more=more)
    helpers.append(worker_module("releases/chat_api"))
    return code + WITH_HANDLER.format(trust=trust)


def _assertion(renderer: Renderer, fault: Fault) -> str:
    if fault.crash:
        return ""
    condition, complaint = ASSERTIONS[fault.code]
    code = (
        "encode = lambda text: tokenizer.encode(text, add_special_tokens=False)\n"
        if "encode(" in condition
        else ""
    )
    if "stops" in condition:
        code += f"stops = {sorted(stop_ids(renderer))}  # The tokenizer's EOS, and the generation config's.\n"
    return f"{code}assert {condition.format(sign=fault.sign)}, {complaint!r}\n"
