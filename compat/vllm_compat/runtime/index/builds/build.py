"""What is known of a build, under the label that stands for it wherever a release's number does.

A label is a version whose local part changes with the build's content, such as
`0.11.0+folder.1a2b3c4d`. So nothing that is kept under a label outlives an edit.
"""

import dataclasses
from dataclasses import dataclass, field
from datetime import datetime, timezone

from packaging.version import Version

from vllm_compat.core.errors import HarnessError
from .. import projects

# What only compiling makes. A source folder takes these from the release before it.
COMPILED = (".so", "/vllm-rs")
GENERATED = ("_pb2.py", "_pb2.pyi", "_pb2_grpc.py", "/commit_id.py")
FETCHED_WHILE_COMPILING = ("vllm/third_party/", "vllm/vllm_flash_attn/")


@dataclass(frozen=True)
class Build:
    label: str
    url: str
    # Builds that have the same name here share an environment.
    environment_name: str
    wheels: tuple[projects.IndexFile, ...] = ()
    # A folder's package by path, as it was when the run began, and its requirements.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    requires: tuple[str, ...] = ()

    @property
    def base(self) -> str:
        """The last release that came no later than this build."""
        return str(around(self.label)[0].version)


KNOWN: dict[str, Build] = {}


def is_folder(version: str) -> bool:
    return version in KNOWN and not KNOWN[version].wheels


def is_from_compiling(name: str) -> bool:
    return name.endswith(COMPILED + GENERATED) or name.startswith(FETCHED_WHILE_COMPILING)


def around(version: str) -> tuple[projects.Release, projects.Release | None]:
    """Return the releases between which a version lies. Both are the release that it names, if any."""
    own = Version(Version(version).public)
    published = [release for release in projects.releases("vllm").values() if release.wheels]
    if not published:
        raise HarnessError("The package index has no wheels of vllm.")
    before = [release for release in published if release.version <= own] or published[:1]
    return before[-1], next((release for release in published if release.version >= own), None)


def release_of(version: str) -> projects.Release:
    """Return a vLLM release, or a build in the form of one.

    A build is dated like the release that it leads to, so that it gets the libraries of its time.
    """
    if (build := KNOWN.get(version)) is None:
        return projects.release("vllm", version)
    before, after = around(version)
    moment = after.uploaded if after else datetime.now(timezone.utc)
    dated = moment.isoformat() if moment else None
    wheels = (dataclasses.replace(wheel, uploaded=dated) for wheel in build.wheels or before.wheels)
    return projects.Release(Version(version), tuple(wheels))


def readable(installed: str) -> str:
    """Return the name under which the sources of an installed vLLM can be read.

    No index has what the user built and installed, so the release of that number stands for it.
    """
    return installed if installed in KNOWN else installed.partition("+")[0]


def requirement(version: str) -> str:
    """Return the requirement by which a user installs that release or build."""
    return f"vllm @ {KNOWN[version].url}" if version in KNOWN else f"vllm=={readable(version)}"
