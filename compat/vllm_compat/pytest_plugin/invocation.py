"""Describe this pytest run, so that a release's environment can repeat it."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import pytest

from vllm_compat.inputs.suites import Suite

# What the user adds to a test's name on the command line to choose one release.
RELEASE_ID = re.compile(r"\[vllm-(\d[^\]-]*)(?:-(.*))?\]$")
# They work on the run as a whole, which stays with the host.
HOSTS_PLUGINS = ("pytest-xdist", "pytest-cov")


def with_release(name: str, release: str) -> str:
    file, colons, rest = name.partition("::")
    function, _, parameters = rest.partition("[")
    return f"{file}{colons}{function}[vllm-{release}{'-' + parameters if parameters else ']'}"


def without_release(argument: str) -> str:
    return RELEASE_ID.sub(lambda found: f"[{found[2]}]" if found[2] is not None else "", argument)


def suite_of(config: pytest.Config, marking: tuple[Path, ...]) -> Suite:
    option = config.option
    # Files only, since a test that one release lacks would end that release's session.
    arguments = list(dict.fromkeys(given.partition("::")[0] for given in config.args))
    arguments += [f"--import-mode={option.importmode}", *["--pyargs"] * option.pyargs]
    arguments += [f"--config-file={config.inipath}"] * bool(config.inipath)
    arguments += ["--noconftest"] * option.noconftest
    listed = {
        "ignore": option.ignore,
        "ignore-glob": option.ignore_glob,
        "override-ini": option.override_ini,
    }
    arguments += [f"--{flag}={value}" for flag, values in listed.items() for value in values or ()]
    for name in option.plugins:
        arguments += ["-p", name] * (not re.match("xdist|vllm_compat|pytest_cov", name))
    options = {name: value for name, value in vars(option).items() if _is_plain(value)}
    cwd = config.invocation_params.dir
    return Suite(
        config.rootpath,
        cwd,
        arguments,
        options,
        tuple(_plugins(config)),
        tuple(config.getini("compat_requirements")),
        marking,
        imports_from_cwd=str(cwd) in sys.path or "" in sys.path,
    )


def _plugins(config: pytest.Config) -> list[str]:
    """Return the run's published plugins. Tests may rest on one that the project does not declare."""
    found = (dist for _, dist in config.pluginmanager.list_plugin_distinfo())
    published = (dist.project_name for dist in found if not dist.read_text("direct_url.json"))
    names = {name.lower().replace("_", "-") for name in published}
    return sorted(
        name for name in names if name.startswith("pytest-") and name not in HOSTS_PLUGINS
    )


def _is_plain(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False
