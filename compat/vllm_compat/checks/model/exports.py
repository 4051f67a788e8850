"""Run the exports that a cell names, and give back the cell with their files in their place."""

import dataclasses
import json
from datetime import datetime
from pathlib import Path

from packaging.version import Version

from vllm_compat.checks.attempt import Attempt
from vllm_compat.checks.base import Judge
from vllm_compat.checks.context import Context
from vllm_compat.core import cache
from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.core.files import building, digest
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.adapters import max_rank_for
from vllm_compat.inputs.clients import find_client
from vllm_compat.inputs.exporters import Exporter
from vllm_compat.inputs.models import PLAIN_MODEL, Model
from vllm_compat.inputs.templates import Template, templates_in
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import projects, selection
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from .miniature.assembly import add_weights, lay_out


def judge_exported(context: Context, judge: Judge, cell: Cell) -> Outcome:
    """Judge the cell with the files that its exports write."""
    return judge(_with_exports(cell, context))


def _with_exports(cell: Cell, context: Context) -> Cell:
    model = cell.model
    for role in ("template", "base"):
        template: Template | None = getattr(cell, role)
        if template and template.exporter:
            original = (model and model.original) or (cell.base and cell.base.model) or PLAIN_MODEL
            text = cell.base.variants.get("default") if cell.base and role == "template" else None
            folder = _export(original, template.exporter, cell.environment, context, text)
            written = Template(template.source, _template_in(folder / "merged"))
            cell = dataclasses.replace(cell, **{role: written})  # type: ignore[arg-type]
            if role == "template" and model and not cell.base:
                cell = _with_base(cell, model, folder)
    if model is None or model.exporter is None:
        return cell
    folder = _export(model.original, model.exporter, cell.environment, context, None)
    if cell.check != "template":
        return dataclasses.replace(cell, model=_as_files(model, folder))
    cell = cell if cell.base else _with_base(cell, model, folder)
    if model.has_tokenizer:
        return dataclasses.replace(cell, model=_as_files(model, folder))
    # A generated tokenizer says nothing about the real one's special tokens.
    written = Template(model.name, _template_in(folder / "merged"))
    return dataclasses.replace(cell, model=model.original, template=written)


def _with_base(cell: Cell, model: Model, folder: Path) -> Cell:
    """Give the cell the template from before the export, whose abilities the new one must keep."""
    variants = _template_in(folder / "base")
    return dataclasses.replace(cell, base=Template(model.source, variants)) if variants else cell


def _template_in(folder: Path) -> dict[str, str]:
    return next(iter(templates_in(folder).values()), {})


def _as_files(model: Model, folder: Path) -> Model:
    files = dataclasses.replace(
        model, on_hub=False, real_weights=True, overrides={}, reference=folder / "reference"
    )
    if model.variant == "merged":
        return dataclasses.replace(files, folder=folder / "merged")
    rank = max_rank_for(model.lora.get("r", 0))
    options = {"enable_lora": True, "max_lora_rank": rank, **model.options}
    return dataclasses.replace(
        files, folder=folder / "base", adapter=folder / "adapter", options=options
    )


def _export(
    model: Model, exporter: Exporter, release: Request, context: Context, template: str | None
) -> Path:
    """Return a folder with the `base`, its `adapter`, the `merged` export and PEFT's `reference`."""
    trust = context.settings.trust_remote_code
    if exporter.template and model.kind != "generate":
        raise Unsupported("LLaMA-Factory exports generative models; merge this one with peft.")
    if model.has_own_code and not trust:
        raise Untested("The model brings its own code, which runs only with --trust-remote-code.")
    request = _environment_for(exporter, release, context)
    inputs = model.fingerprint, exporter, template, context.environment(request).identity, trust
    folder = cache.section("sources") / f"export-{digest(inputs, cache.harness_digest())}"
    with building(folder) as partial:
        if partial:
            context.say(f"{model.name}: exporting with {exporter.source}")
            worker, seconds = context.workspace(request).worker, context.settings.timeout
            with worker.job(seconds, uses_vllm=False) as job, Attempt() as attempt:
                _run(job, model, exporter, partial, trust, template)
            if attempt.crash:
                raise Untested(
                    f"{exporter.source} cannot export this model ({attempt.crash}); try another exporter."
                )
    return folder


def _run(
    job: Job, model: Model, exporter: Exporter, folder: Path, trust: bool, template: str | None
) -> None:
    (folder / "base").mkdir()
    files = lay_out(job, model, folder / "base", trust, "full" if model.real_weights else "small")
    add_weights(job, files)
    if files.no_reference:
        raise Untested(f"No adapter can be made: {files.no_reference}; try another --transformers.")
    if template and not model.has_tokenizer:
        path = folder / "base/tokenizer_config.json"
        path.write_text(json.dumps({**json.loads(path.read_bytes()), "chat_template": template}))
    job.call(protocol.make_adapter(folder, str(files.model_class), trust, model.lora))
    if exporter.template:
        job.call(protocol.merge_with_llamafactory(folder, exporter.template, trust))
    else:
        (folder / "merged").symlink_to("reference")


def _environment_for(exporter: Exporter, release: Request, context: Context) -> Request:
    """Return where the exporter runs: beside the release, or else beside one of its own time."""
    if release.python:
        name, _, version = exporter.requirement.partition("==")
        installed = context.environment(release).packages.get(name)
        if installed is None or version not in ("", installed):
            raise Untested(
                f"--python installs nothing, and that interpreter lacks {exporter.requirement}."
            )
        return release
    tool = {"extras": (exporter.requirement,), "extras_date": exporter.published}
    beside = dataclasses.replace(release, **tool)  # type: ignore[arg-type]
    try:
        context.environment(beside)
    except Unsupported:
        if exporter.published is None:
            raise
        return Request(_release_of_its_time(exporter), **tool)  # type: ignore[arg-type]
    return beside


def _release_of_its_time(exporter: Exporter) -> str:
    declared = find_client(exporter.requirement, Path()).declared
    allowed = selection.select("vllm", [f"{declared or ''},>=0.5.3".lstrip(",")])
    dates = {version: projects.releases("vllm")[Version(version)].uploaded for version in allowed}
    published = datetime.fromisoformat(str(exporter.published))
    return next((v for v in reversed(allowed) if (dates[v] or published) <= published), allowed[0])
