"""Reproductions that start an engine. Each makes the calls that its trial made."""

from pathlib import Path
from typing import Any

from vllm_compat.checks.downloads import folder_code
from vllm_compat.checks.script import Script, assertion, indent, literal
from vllm_compat.core.crash import Crash
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.environments.overlay import Overlay
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import LLM, Call
from ..engine.portable import portable
from ..engine.requests import Sender
from ..engine.trial import Trial

MISMATCH = "AssertionError: vLLM and transformers disagree"
WRONG_ANSWER = "AssertionError: the answer is not what the request asks for"
MISSING_TENSOR = "AssertionError: vLLM starts without a tensor that the model needs"
NO_EMBEDDING = "AssertionError: vLLM accepts a token that has no embedding"
POOLING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def for_crash(trial: Trial, crash: Crash) -> Script:
    if not trial.options:  # Importing it was enough.
        script = Script.in_environment(trial.worker.environment)
        return script.add(script.call(protocol.describe_release()), ending_in=crash)
    script = with_model(trial, own_tokenizer=bool(trial.pairs) or crash.involves_tokenizer)
    lines = starting(script, trial)
    if crash is not trial.start_crash:
        lines += _ask(script, trial, with_pairs=bool(trial.answers and trial.pairs))
    return script.add(*lines, ending_in=crash)


def for_log_probabilities(trial: Trial, allowed: float) -> Script:
    script, call = with_model(trial), trial.log_probabilities_call()
    return script.add(
        *starting(script, trial),
        *_ask(script, trial),
        f"expected = {in_reference(script, trial, call, prompts='prompts', answers='answers')}",
        'print("largest difference:", gap := generation_gap(answers, expected))',
        assertion(f"gap <= {allowed}", MISMATCH),
    )


def for_pooled_values(trial: Trial, modes: list[str], allowed: float) -> Script:
    script = with_model(trial, own_tokenizer=bool(trial.scores))
    script.add(*starting(script, trial), *_ask(script, trial, with_pairs=bool(trial.scores)))
    return script.add(*comparing_answers(script, trial, modes, allowed))


def comparing_answers(script: Script, trial: Trial, modes: list[str], allowed: float) -> list[str]:
    """Code that holds the script's `answers` against transformers."""
    return [
        f"outputs = {in_reference(script, trial, trial.outputs_call([]), inputs='answers')}",
        f"gap, form = pooled_gap(answers, outputs, {modes})",
        'print("vLLM:", flatten(answers[0]["values"])[:8], "differs by", gap, "from", form)',
        assertion(f"gap <= {allowed}", MISMATCH),
    ]


def for_pooling_request(sender: Sender, call: Call[Any], crash: Crash | None) -> Script:
    """A script that sends one pooling request, and passes on a right answer or a clear refusal."""
    trial, right = sender.trial, sender.right
    script = with_model(trial, own_tokenizer=bool(crash and crash.involves_tokenizer))
    lines = [*starting(script, trial), f"prompt = {literal(call.arguments['prompt'])}"]
    sending = f"got = {script.call(call, show=True, prompt='prompt')}"
    if crash:
        return script.add(*lines, _unless_refused(sending, crash), ending_in=crash)
    outputs = in_reference(script, trial, trial.outputs_call([]), inputs="[usual]")
    terms = ", ".join(map(literal, (right.kind, right.fields, right.modes, right.tolerance)))
    return script.add(
        *lines,
        f"(usual,) = {script.call(trial.ask_call([]), prompts='[prompt]')}",
        _unless_refused(sending, None),
        f"(output,) = {outputs}",
        f'right = RightAnswer({terms}, usual["values"], output)',
        assertion(
            f"not right.problem({literal(call.arguments['params'] or {})}, got)", WRONG_ANSWER
        ),
    )


def for_missing_tensor(trial: Trial) -> Script:
    script, call = with_model(trial), protocol.loading_report(trial.reference_terms())
    return script.add(
        *starting(script, trial),
        f'print("missing:", missing := {in_reference(script, trial, call)}["missing"])',
        assertion("not missing", MISSING_TENSOR),
    )


def for_stray_token(trial: Trial, crash: Crash | None) -> Script:
    assert trial.stray is not None
    script = with_model(trial, own_tokenizer=True)
    return script.add(
        *starting(script, trial),
        f"number = llm.get_tokenizer().convert_tokens_to_ids({trial.stray.text!r})",
        script.call(trial.ask_call([]), show=True, prompts="[[number]]"),
        assertion(f"number < {trial.stray.rows}", NO_EMBEDDING),
        ending_in=crash,
    )


def for_generation_request(trial: Trial, submit: Call[None], crash: Crash) -> Script:
    script = with_model(trial, own_tokenizer=crash.involves_tokenizer)
    return script.add(
        *starting(script, trial),
        _unless_refused(script.call(submit, show=True), crash),
        script.call(protocol.finish_requests(LLM)),
        ending_in=crash,
    )


def _unless_refused(code: str, crash: Crash | None) -> str:
    handler = 'print("Refused clearly:", error)\nsys.exit(0)'
    if crash:
        handler = (
            f"if type(error).__name__ == {crash.type.rpartition('.')[2]!r}:\n    raise\n{handler}"
        )
    return f"try:\n{indent(code)}\nexcept Exception as error:\n{indent(handler)}"


def starting(script: Script, trial: Trial) -> list[str]:
    start, *rest = trial.start_calls()
    options = literal(portable(trial.options, trial.subject.model, trial.gpu))
    return [script.call(start, show=True, options=options), *map(script.call, rest)]


def _ask(script: Script, trial: Trial, with_pairs: bool = False) -> list[str]:
    asking = script.call(trial.ask_call(trial.prompts), show=True, prompts="prompts")
    lines = [f"prompts = {literal(trial.prompts)}", f"answers = {asking}"]
    if with_pairs:
        lines.append(f"answers += {script.call(protocol.score_pairs(LLM, trial.pairs))}")
    return lines


def in_reference(script: Script, trial: Trial, call: Call[Any], **names: str) -> str:
    return script.call(call, show=False, via="newer" if trial.subject.overlay else "", **names)


def overlay_line(overlay: Overlay) -> str:
    """Defines `newer`, which calls a probe with libraries that the release does not have."""
    return f"newer = in_overlay({str(overlay.folder)!r},\n    {literal(list(overlay.pins))})"


def with_model(trial: Trial, own_tokenizer: bool = False) -> Script:
    """A script that lays the trial's model out in `folder`."""
    subject, model = trial.subject, trial.subject.model
    script = Script.in_environment(trial.worker.environment)
    script.places[subject.folder] = "folder"
    if model.reference:  # An export's files exist only in our cache.
        _copy_export(script, model)
        script.add('folder = new_folder(copy_of=BESIDE / "model")')
    elif model.real_weights:
        source = folder_code(model, with_weights=True)
        script.add(
            "folder = new_folder()", f'link_files({source}, folder, {{"config.json": {{}}}})'
        )
    else:
        keeps_all = own_tokenizer or bool(subject.media) or (subject.trust and model.has("*.py"))
        for name, path in model.small_files.items():
            if keeps_all or name in POOLING_FILES or name.endswith("/config.json"):
                script.copies[f"model/{name}"] = path
        copy = 'copy_of=BESIDE / "model"' if script.copies else ""
        script.add(f"folder = new_folder({copy})")
        if subject.has_generated_tokenizer or not keeps_all:
            script.add(script.call(protocol.generate_tokenizer(subject.folder, not model.folder)))
    script.add(f'(folder / "config.json").write_text(json.dumps({literal(subject.config)}))')
    if subject.overlay:
        script.add(overlay_line(subject.overlay))
    script.add(*(in_reference(script, trial, call) for call in subject.calls))
    if model.own_adapter and subject.adapter:
        script.places[subject.adapter] = 'folder / "adapter"'
        if model.real_weights:
            script.places[subject.adapter] = folder_code(model.own_adapter, with_weights=True)
    return script


def _copy_export(script: Script, model: Model) -> None:
    folders = {"model": model.folder, "adapter": model.adapter, "reference": model.reference}
    for name, folder in folders.items():
        if folder:
            script.places[folder] = f'BESIDE / "{name}"'
            for path in filter(Path.is_file, folder.rglob("*")):
                script.copies[f"{name}/{path.relative_to(folder)}"] = path
