"""The folder is a model that can be served, and the release can read its small files as saved."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script, assertion, folder_code
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import NoVerdict, Untested, UsageError
from vllm_compat.inputs.adapters import max_rank_for
from vllm_compat.inputs.model_lookup import base_of, find_model
from vllm_compat.inputs.models import ADAPTER_CONFIG, Model
from vllm_compat_worker import protocol
from ..answers import Answer, Gap, Held
from ..checkpoint.faults import some_of
from ..stage import Stage, Subject

OTHER_BASE = "AssertionError: the adapter names another base"


def run(subject: Subject) -> Iterator[Answer]:
    model = subject.model
    if model.is_bare_adapter:
        yield _bare_adapter(subject)
        return
    if model.reference and model.is_quantized:
        raise Untested("An export is tried only without quantization; name the 16-bit model.")
    if model.own_adapter and not _is_named_base(model, model.own_adapter):
        yield _other_base(subject, model.own_adapter)
    if model.oddly_saved and not (model.is_resaved or subject.broken_by):
        yield _oddly_saved(subject)
    yield Held()


def _bare_adapter(subject: Subject) -> Fault[None]:
    """Return the fault of a LoRA adapter that is given to vLLM as if it were a model."""
    model, folder = subject.model, subject.scratch / "model"
    folder.mkdir()
    for name, path in model.small_files.items():
        if "/" not in name:
            (folder / name).symlink_to(path)
    crash = subject.workspace.ask(protocol.read_engine_config(folder))
    if crash is None:
        raise Untested("This release finds the adapter's base by itself; name it with --adapter.")
    blame.rule_out_machine(crash, subject.workspace.worker.device)
    # The script gives the folder the same name, so it ends in the same words.
    crash.message = crash.message.replace(str(folder), "model")
    script = Script.in_environment(subject.workspace.environment)
    script.places[folder] = 'Path("model")'
    script.copies = {f"model/{name}": path for name, path in model.small_files.items()}
    reading = script.call(protocol.read_engine_config(folder), show=True)
    return Fault.of_crash(
        "load.crash",
        crash,
        "The folder holds a LoRA adapter that was never merged, and vLLM cannot serve that as a model.",
        layer="checkpoint",
        script=script.add("os.chdir(BESIDE)", reading, ending_in=crash),
        advice="Serve its base with the adapter, or merge the two and serve the result.",
        changes=list(_on_its_base(model)),
        rule="checkpoint-files",
    )


def _on_its_base(model: Model) -> Iterator[Change]:
    """Yield the change that serves a bare adapter on its base, if that can be found."""
    assert model.folder is not None
    adapter = dataclasses.replace(model, is_adapter=True, options={}, overrides={})
    try:
        named = base_of(adapter)
        base = find_model(
            named["id"], model.folder.parent, options=named["options"] | model.options
        )
    except (UsageError, NoVerdict):
        return
    rank = adapter.config.get("r")
    yield Change(
        "Serve its base, and pass the adapter with each request.",
        options={"max_lora_rank": max_rank_for(rank)} if type(rank) is int else {},
        cell={"model": base.with_adapter(adapter)},
    )


def _is_named_base(model: Model, adapter: Model) -> bool:
    """Return whether the model may be the base that the adapter's config names.

    Folders move between machines, so the last part of a name is all that is compared.
    """
    named = adapter.config.get("base_model_name_or_path")
    if not named or model.folder is None:
        return True
    names = [model.source, model.config.get("_name_or_path"), model.folder.resolve()]
    return _short_name(named) in [_short_name(str(name)) for name in names if name]


def _short_name(source: str) -> str:
    """Return a model's name without its owner, from a hub id, a folder or a folder of the hub's cache."""
    parts = Path(source.replace("\\", "/").lower()).parts or ("",)
    cached = [part for part in parts if part.startswith("models--")]
    return cached[0].rpartition("--")[2] if cached else parts[-1]


def _other_base(subject: Subject, adapter: Model) -> Fault[None]:
    named, source = adapter.config["base_model_name_or_path"], subject.model.source
    config = f"json.loads(({folder_code(adapter, with_weights=False)} / {ADAPTER_CONFIG!r}).read_bytes())"
    return Fault(
        "load.wrong-result",
        ("other base", adapter.source, source),
        f"The adapter was trained on {named}, and is served on {source}. Unless those have the "
        "same weights, it loads and answers worse.",
        "warning",
        "checkpoint",
        "base_model_name_or_path",
        error=OTHER_BASE,
        script=Script.in_environment(subject.workspace.environment).add(
            f"config = {config}",
            assertion(f"config['base_model_name_or_path'] == {source!r}", OTHER_BASE),
        ),
        advice=f"Serve it on {named}. If this is a copy of that, name it in {ADAPTER_CONFIG}.",
    )


def _oddly_saved(subject: Subject) -> Fault[None] | Gap:
    """Give the release each file that is not plain UTF-8, just as it was saved.

    We read such files whatever their encoding, and give all later stages plain copies.
    """
    model, full = subject.model, subject.full
    assert model.folder is not None
    names = sorted(model.oddly_saved, key=lambda name: name != "config.json")
    summary = f"Save {', '.join(names)} as UTF-8 without a byte order mark."
    plain = full.layer_settings({})
    plain_cause = plain.cause if isinstance(plain, Crash) else None
    for name in [name for name in names if "/" not in name]:
        crash = full.layer_settings({}, saved=model.folder / name)
        if isinstance(crash, Crash) and crash.cause != plain_cause:
            folder, options = folder_code(model, with_weights=False), subject.layout.options
            building = f"FullSizeLoad({folder}, {as_arguments(options)}).build()"
            return Fault(
                "load.crash",
                ("encoding", model.source, name),
                f"{name} has a byte order mark, or is not in UTF-8, and vLLM cannot read it.",
                layer="checkpoint",
                name=name,
                crash=crash,
                script=Script.in_environment(subject.workspace.environment).add(
                    building, ending_in=crash
                ),
                advice=summary,
                changes=[Change(summary, resaves=True)],
                rule="checkpoint-files",
            )
    return Gap(
        f"vLLM may misread or pass over {some_of(names, 'file')}, and a plain copy was checked. {summary}"
    )


STAGE = Stage("files", run, needs=())
