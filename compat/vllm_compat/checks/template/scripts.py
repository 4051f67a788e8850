"""Reproductions that render one conversation, by the calls with which the check rendered it."""

from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat.inputs.models import PLAIN_CONFIG
from vllm_compat.inputs.templates import choose_variant
from vllm_compat_worker import protocol
from .faults import RUNAWAY, TemplateFault
from .renderer import RENDER_BYTES, Renderer
from .survey import Survey
from .tokens import configured_stops

# What must hold once the fault is gone, and what the script says while it does not.
ASSERTIONS = {
    "template.lost": ('{sign!r} in prompt["text"].lower()', "the text is missing from the prompt"),
    "template.garbled": ('{sign!r} not in prompt["text"]', "the text is garbled in the prompt"),
    "template.doubled-bos": (
        'prompt["first_ids"][:2] != [tokenizer.bos_token_id] * 2',
        "the prompt starts with two BOS tokens",
    ),
    "template.unknown-marker": (
        '{sign!r} not in prompt["text"] or len(tokenize(tokenizer, {sign!r})) == 1',
        "the turn marker is not one token",
    ),
    "template.no-stop": (
        '{sign!r} not in prompt["text"] or tokenize(tokenizer, {sign!r})[-1] in stops',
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


def error_of(fault: TemplateFault) -> str:
    """Return the line with which the fault's reproduction ends."""
    return fault.crash.summary if fault.crash else f"AssertionError: {ASSERTIONS[fault.code][1]}"


def for_fault(survey: Survey, fault: TemplateFault) -> Script:
    renderer, request = survey.renderer, fault.evidence.request
    uses_model_files = renderer.subject.model.has_tokenizer and _needs_tokenizer(survey, fault)
    template = survey.template_for(request)
    if template is None and not uses_model_files:
        template = choose_variant(survey.variants, request)
    script = _with_tokenizer(survey, fault, uses_model_files)
    opening, *for_server = renderer.opening_calls
    script.add(script.call(opening), f"template = {literal(template)}")
    if fault.code == "template.missing":
        return script.add(_assertion(fault))
    if for_server:
        config = renderer.subject.config if uses_model_files else PLAIN_CONFIG
        script.add(f'(folder / "config.json").write_text(json.dumps({literal(config)}))')
        script.add(*map(script.call, for_server))
    if fault.code == RUNAWAY:
        script.add(script.call(protocol.limit_memory(RENDER_BYTES)))
    if fault.code == "template.no-stop":
        stops = configured_stops(renderer.subject.model)
        script.add(f"stops = [tokenizer.eos_token_id] + {stops}  # The generation config's.")
    rendering = renderer.render_call(request, template)
    return script.add(
        f"request = {literal(request)}",
        f"prompt = {script.call(rendering, show=True, request='request', template='template')}",
        'print(prompt["text"])',
        "" if fault.crash else _assertion(fault),
        ending_in=fault.crash,
    )


def for_conflict(renderer: Renderer, fault: TemplateFault) -> Script:
    files = renderer.subject.model.small_files
    copies = {f"model/{n}": files[n] for n in ("chat_template.jinja", "tokenizer_config.json")}
    return Script(["dependencies = []"], copies=copies).add(
        'folder = BESIDE / "model"',
        'separate = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")',
        'settings = json.loads((folder / "tokenizer_config.json").read_bytes())',
        _assertion(fault),
    )


def _with_tokenizer(survey: Survey, fault: TemplateFault, uses_model_files: bool) -> Script:
    """Start a script that has a tokenizer in `folder`: the model's, or a generated one."""
    subject = survey.renderer.subject
    script = Script.in_environment(survey.renderer.job.worker.environment)
    script.places[subject.folder] = "folder"
    # A transformers that is too old to find the model's template file must still be given it.
    is_unread = fault.code == "template.missing" and survey.is_bundled
    for name, path in subject.model.small_files.items():
        if uses_model_files or (is_unread and name.endswith(".jinja")):
            script.copies[f"model/{name}"] = path
    script.stands_alone = survey.renderer.via == "transformers" and not (
        fault.crash and fault.crash.wrapped
    )
    script.add("scratch = tempfile.TemporaryDirectory()", "folder = Path(scratch.name)")
    if script.copies:
        script.add('shutil.copytree(BESIDE / "model", folder, dirs_exist_ok=True)')
    if not uses_model_files:
        script.add("save_byte_tokenizer(folder)")
    return script


def _needs_tokenizer(survey: Survey, fault: TemplateFault) -> bool:
    if not survey.variants or fault not in survey.witnesses:
        return True
    lines, line = survey.source.splitlines(), fault.evidence.line
    return line is not None and line <= len(lines) and "_token" in lines[line - 1]


def _assertion(fault: TemplateFault) -> str:
    return assertion(ASSERTIONS[fault.code][0].format(sign=fault.evidence.sign), error_of(fault))
