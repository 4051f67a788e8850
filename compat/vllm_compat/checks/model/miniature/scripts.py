"""The parts of a reproduction that builds a trial's model, and makes the calls that the trial made."""

from pathlib import Path
from typing import Any

from vllm_compat.checks.script import Script, folder_code, literal
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.sentence_models import module_weights
from vllm_compat.runtime.environments.overlay import Overlay
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import LLM, Call
from .options import portable
from .trial import Trial

MISMATCH = "AssertionError: vLLM and transformers disagree"
POOLING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def starting(script: Script, trial: Trial) -> list[str]:
    """Return code that starts the trial's engine as `llm`."""
    start, *rest = trial.start_calls()
    options = literal(portable(trial.options, trial.model, trial.workspace.gpu))
    return [script.call(start, show=True, options=options), *map(script.call, rest)]


def asking(script: Script, trial: Trial, with_pairs: bool = False) -> list[str]:
    """Return code that sets `prompts`, and gets the engine's `answers`."""
    call = script.call(trial.ask_call(trial.prompts), show=True, prompts="prompts")
    lines = [f"prompts = {literal(trial.prompts)}", f"answers = {call}"]
    if with_pairs:
        lines.append(f"answers += {script.call(protocol.score_pairs(LLM, trial.pairs))}")
    return lines


def in_reference(script: Script, trial: Trial, call: Call[Any], **names: str) -> str:
    """Return code that makes `call` with the libraries that give the right answers."""
    return script.call(call, show=False, via="newer" if trial.files.overlay else "", **names)


def overlay_line(overlay: Overlay) -> str:
    """Return code that defines `newer`, which calls a probe with libraries that the release lacks."""
    return f"newer = in_overlay({str(overlay.folder)!r},\n    {literal(list(overlay.pins))})"


def with_model(trial: Trial, with_tokenizer: bool = False) -> Script:
    """Return a script that lays the trial's model out in `folder`.

    Unless it is asked for, the model's tokenizer is replaced by a generated one, which is smaller.
    """
    files, model = trial.files, trial.model
    script = Script.in_environment(trial.workspace.environment)
    script.places[files.folder] = "folder"
    # A fix's script shares these copies with the reproduction, so it makes its edits as it runs.
    saved = model.as_saved
    if model.reference:  # An export's files exist only in our cache.
        _copy_export(script, model)
        script.add(_new_folder(script))
    elif model.real_weights:
        script.copies = {f"model/{name}": saved.small_files[name] for name in saved.rewritten}
        source = folder_code(model, with_weights=True)
        script.add(_new_folder(script), f'link_files({source}, folder, {{"config.json": {{}}}})')
    else:
        keeps_all = with_tokenizer or bool(files.media) or (files.trust and model.has("*.py"))
        for name, path in saved.small_files.items():
            if keeps_all or name in POOLING_FILES or name.endswith("/config.json"):
                script.copies[f"model/{name}"] = path
        script.copies.update(
            {f"model/{name}": path for name, path in module_weights(model).items()}
        )
        script.add(_new_folder(script))
        if files.has_generated_tokenizer or not keeps_all:
            script.add(script.call(protocol.generate_tokenizer(files.folder, not model.folder)))
    script.add(f'(folder / "config.json").write_text(json.dumps({literal(files.config)}))')
    if model.edited_files:
        script.add(f"write_files(folder, {script.edits(model.edited_files)})")
    if files.overlay:
        script.add(overlay_line(files.overlay))
    script.add(*(in_reference(script, trial, call) for call in files.calls))
    if model.own_adapter and files.adapter:
        script.places[files.adapter] = 'folder / "adapter"'
        if model.real_weights:
            script.places[files.adapter] = folder_code(model.own_adapter, with_weights=True)
    return script


def _new_folder(script: Script) -> str:
    arguments = 'copy_of=BESIDE / "model"' if script.copies else ""
    return f"folder = new_folder({arguments})"


def _copy_export(script: Script, model: Model) -> None:
    folders = {"model": model.folder, "adapter": model.adapter, "reference": model.reference}
    for name, folder in folders.items():
        if folder:
            script.places[folder] = f'BESIDE / "{name}"'
            for path in filter(Path.is_file, folder.rglob("*")):
                script.copies[f"{name}/{path.relative_to(folder)}"] = path
