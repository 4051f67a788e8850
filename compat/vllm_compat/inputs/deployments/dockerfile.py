"""The container that a Dockerfile's last stage describes."""

import contextlib
import copy
import dataclasses
import io
import itertools
import json
import posixpath
import re

from dockerfile_parse import DockerfileParser

from . import shell
from .documents import documents_in
from .launches import Container, Host
from .words import Variable, Variables, Word, variables_of

IMPLICIT_SHELL = "(shell)"


def container_in(file: Word) -> Container:
    stages: dict[str, Container] = {}
    stage, arguments = Container(Host(file.source.folder, mounts={})), Variables()
    for name, line in _instructions(file):
        known = {**arguments, **stage.variables}
        if name == "FROM" and (words := _without_flags(shell.split(line, known))):
            if base := stages.get(words[0].text.lower()):
                stage = copy.copy(base)
            else:
                stage = Container(Host(file.source.folder, words[0], {}))
            stages[words[-1].text.lower() if words[1:] else ""] = stage
        elif name == "ARG":
            for word in shell.split(line, known):
                if word.text not in arguments:  # A stage takes an outer one over by its name.
                    arguments |= variables_of(word)
        elif name == "ENV":
            stage.variables = {**stage.variables, **_environment(line, known)}
        elif name == "ENTRYPOINT":
            stage.entrypoint = _command(line)
        elif name == "CMD":
            stage.arguments = _command(line)
        elif name == "WORKDIR":
            directory = posixpath.join(stage.host.directory, line.text)
            stage.host = dataclasses.replace(stage.host, directory=directory)
        elif name in ("COPY", "ADD") and not re.search("--from|<<", line.text):
            paths = [word.text for word in _without_flags(shell.split(line, known))]
            stage.host = _copying(stage.host, paths)
    if stage.entrypoint and stage.entrypoint[0].text == IMPLICIT_SHELL:
        stage.arguments = []  # Docker passes none to the shell form.
    return stage


def _instructions(file: Word) -> list[tuple[str, Word]]:
    starts = [0, *itertools.accumulate(len(line) + 1 for line in file.text.split("\n"))]
    found = []
    for entry in DockerfileParser(fileobj=io.BytesIO(file.text.encode())).structure:
        raw = file.part(starts[entry["startline"]], starts[entry["endline"] + 1])
        rest = raw.without(r"(?m)\A\s*\w+\s+|^[ \t]*#.*\n|\\[ \t]*\n")
        found.append((entry["instruction"], rest.decoded(entry["value"])))
    return found


def _command(line: Word) -> list[Word]:
    with contextlib.suppress(ValueError):
        if isinstance(json.loads(line.text), list):
            without_tabs = line.replacing("\t", lambda tab: line.group(tab).saying(" "))
            return documents_in(without_tabs)[0].words()
    return [line.saying(IMPLICIT_SHELL), line.saying("-c"), line]


def _environment(line: Word, known: Variables) -> Variables:
    words = shell.split(line, known)
    if words and "=" not in words[0].text:  # The older form, with one name and no sign.
        value = line.joining(piece for word in words[1:] for piece in (word.saying(" "), word))
        return {words[0].text: Variable(words[0], value.part(1))}
    return variables_of(*words)


def _copying(host: Host, paths: list[str]) -> Host:
    mounts = dict(host.mounts or {})
    for source in paths[:-1]:
        target, local = posixpath.join(host.directory, paths[-1]), host.folder / source
        is_into_folder = target.endswith(("/", "/.")) and not local.is_dir()
        mounts[posixpath.join(target, local.name) if is_into_folder else target] = local
    return dataclasses.replace(host, mounts=mounts)


def _without_flags(words: list[Word]) -> list[Word]:
    return [word for word in words if not word.text.startswith("--")]
