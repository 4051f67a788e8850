"""Read files out of a vLLM release's source package, which has its tests, docs and recipes."""

import re
import tarfile

import requests

from . import http, projects


def source_package(release: str) -> projects.IndexFile | None:
    files = projects.release("vllm", release).files
    return next((file for file in files if file.filename.endswith(".tar.gz")), None)


def source_files(release: str, pattern: str) -> dict[str, str]:
    """Return the text of each file whose path matches, by its path within the package."""

    def read(response: requests.Response) -> dict[str, str]:
        with tarfile.open(fileobj=response.raw, mode="r|gz") as archive:
            return {
                member.name.partition("/")[2]: file.read().decode()
                for member in archive
                if member.isfile() and re.search(pattern, member.name)
                if (file := archive.extractfile(member))
            }

    package = source_package(release)
    return (package and http.fetch(package.url, read)) or {}
