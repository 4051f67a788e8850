"""Put the project under test, and what it requires, over a release's environment."""

import dataclasses
from pathlib import Path

from vllm_compat.checks.context import Context
from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.files import building, content_stamp, digest
from vllm_compat.inputs.suites import BUILD_FILES, Suite
from vllm_compat.runtime import uv
from vllm_compat.runtime.environments.environment import Environment, Request
from vllm_compat.runtime.index import settings

# The project is today's, so what it adds to a release's pins may be of any date.
ANY_DATE = "2999-01-01T00:00:00+00:00"


def layer_of(suite: Suite, release: Request, context: Context) -> tuple[Request, list[Path]]:
    """Return the release with what the project adds, and the folders from which that is imported."""

    def make() -> tuple[Request, list[Path]]:
        environment, installed = context.environment(release.without_client), None
        try:
            installed = suite.project and _installed(suite.project, environment)
        except HarnessError as stop:
            context.say(f"{stop} Its folder is put on the path instead.")
        folder = suite.project or suite.root
        sites = [installed] if installed else list(filter(Path.is_dir, (folder / "src", folder)))
        if release.python:
            return release, sites
        extras = suite.needs(installed)
        return dataclasses.replace(release, extras=extras, extras_date=ANY_DATE), sites

    return context.once((suite, release.without_client), make)


def _installed(project: Path, environment: Environment) -> Path:
    """Return a folder with an editable install, which has the real layout and entry points."""
    declaring = [
        *(project / name for name in BUILD_FILES),
        *sorted(project.glob("requirements*.txt")),
    ]
    key = digest(project, environment.python_version, list(map(content_stamp, declaring)))
    with building(folder := cache.section("sources") / f"project-{key}") as partial:
        if partial:
            words = ["--python", environment.python, "--no-deps", "--target", str(partial)]
            variables = settings.configured().uv_environment
            result = uv.run("pip", "install", *words, "--editable", project, settings=variables)
            if result.returncode:
                raise HarnessError(
                    f"The project in {project} does not build: {uv.complaint(result)}"
                )
    return folder
