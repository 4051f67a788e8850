"""Choose the libraries that give a model's right answers."""

import contextlib
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from vllm_compat.core.errors import HarnessError
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.environments.environment import Environment
from vllm_compat.runtime.environments.overlay import build_overlay
from vllm_compat.runtime.environments.resolve import GRACE, timestamp
from vllm_compat.runtime.index import projects
from vllm_compat.runtime.workers import Worker


def stated_writer(model: Model) -> Version | None:
    """The transformers that saved the config, if the config says."""
    try:
        return Version(str(model.config.get("transformers_version")))
    except InvalidVersion:
        return None


def newer_writer(model: Model, environment: Environment) -> Version | None:
    """The transformers that saved the config, if it is later than the environment's."""
    writer, installed = stated_writer(model), Version(environment.packages["transformers"])
    return writer if writer and writer.release > installed.release else None


def writers_worker(worker: Worker, model: Model) -> Worker:
    """A worker with the transformers that saved the model, or with the newest if it does not say."""
    return _with_transformers(worker, stated_writer(model), [], is_dated=True)


def candidates(worker: Worker, model: Model) -> Iterator[Worker]:
    """Workers that may build the model and compute its answers, best first."""
    writer, environment = newer_writer(model, worker.environment), worker.environment
    extras = ["peft"] if model.own_adapter and "peft" not in environment.packages else []
    # The newest PEFT knows every setting, but may not run beside an old transformers.
    datings = (False, True) if extras else (True,)
    for is_dated in datings if writer else ():
        with contextlib.suppress(HarnessError):
            yield _with_transformers(worker, writer, extras, is_dated)
    if not extras:
        yield worker
        return
    wanted = [f"transformers=={Version(environment.packages['transformers']).public}", *extras]
    for cutoff in dict.fromkeys((None, environment.cutoff)):
        yield worker.layered(build_overlay(environment, wanted, cutoff))


def _with_transformers(
    worker: Worker, writer: Version | None, extras: list[str], is_dated: bool
) -> Worker:
    release, cutoff = _release_for(writer), None
    if is_dated and release.uploaded:
        cutoff = max(timestamp(release.uploaded + GRACE), worker.environment.cutoff or "")
    wanted = [f"transformers=={release.version}", *extras]
    return worker.layered(build_overlay(worker.environment, wanted, cutoff))


def _release_for(writer: Version | None) -> projects.Release:
    """For a development version, the release that followed it."""
    releases = [
        release
        for version, release in projects.releases("transformers").items()
        if not (version.is_prerelease or release.yanked)
    ]
    if not releases:
        raise HarnessError("The package index has no transformers.")
    return next((r for r in releases if writer and r.version >= writer), releases[-1])
