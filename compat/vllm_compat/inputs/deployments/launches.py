"""Recognize the commands that start a server, behind whatever wraps them."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vllm_compat.core.files import read_text
from vllm_compat_worker.protocol import MODULE, SERVE
from . import shell
from .words import MAX_CHARACTERS, UNKNOWN, Source, Variables, Word, variables_of

# The entry point of vLLM's own image, which is one of the other two.
IMAGE = "image"
MENTION = re.compile(rf"\bvllm['\"\s,\\-]+serve\b|{re.escape(MODULE)}")
ONLY_TALKING = ("echo", "printf", "grep", "pgrep", "pkill", "cat", "sed", "man", "which", ":")
CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|init|interactive|tty|privileged|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket)"
)
MAX_DEPTH = 5


@dataclass
class Host:
    """Where a command runs."""

    folder: Path  # Of the deployment's own file.
    image: Word | None = None
    # By path in a container, the local path or the text that is there. None outside a container.
    mounts: dict[str, Path | Word] | None = None
    directory: str = "/"
    gpus: int | None = None
    card: str | None = None

    def find(self, path: str) -> Path | Word | None:
        """Return the file or text that a path in the command stands for, if that is on this machine."""
        if self.mounts is None:
            local = (folder / os.path.expanduser(path) for folder in (self.folder, Path()))
            return next(filter(os.path.exists, local), None)
        path = posixpath.normpath(posixpath.join(self.directory, path))
        for target in sorted(self.mounts, key=len, reverse=True):
            mounted = self.mounts[target]
            rest = posixpath.relpath(path, posixpath.join("/", target))
            if isinstance(mounted, Word):
                if rest == ".":
                    return mounted
            elif not rest.startswith("..") and os.path.exists(mounted / rest):
                return mounted / rest
        return None

    def read(self, path: Word) -> Word | None:
        found = self.find(path.text)
        if isinstance(found, Path):
            return read_beside(found, path.source) if os.path.isfile(found) else None
        return found


def read_source(path: Path) -> Source:
    text = UNKNOWN.sub("\ufffd", read_text(path, "file", MAX_CHARACTERS)).replace("\0", "\ufffd")
    ending = "\r\n" if path.is_file() and b"\r\n" in path.read_bytes() else "\n"
    return Source(os.path.normpath(path), text, path.parent, line_ending=ending)


def read_beside(path: Path, source: Source) -> Word:
    """Read a further file of the deployment that `source` belongs to."""
    file = read_source(path)
    file.text = source.edited.get(file.name, file.text)
    file.unknowns, file.edited = source.unknowns, source.edited
    return file.whole


@dataclass(frozen=True, eq=False)
class Launch:
    entry: str
    head: list[Word]  # The words that name the entry point, or the image.
    words: list[Word]
    variables: Variables
    host: Host
    notes: tuple[str, ...] = ()


@dataclass
class Container:
    host: Host
    entrypoint: list[Word] | None = None
    arguments: list[Word] = field(default_factory=list)
    variables: Variables = field(default_factory=dict)


def in_script(script: Word, variables: Variables, host: Host, depth: int = 0) -> Iterator[Launch]:
    for command in shell.commands_in(script, variables):
        for launch in in_command(command.words, command.variables, host, depth):
            if command.is_broken:
                raise command.words[0].refuse(
                    "this command is not valid shell, as when a quote is open"
                )
            yield dataclasses.replace(launch, notes=(*launch.notes, *command.notes))


def in_command(
    words: list[Word], variables: Variables, host: Host, depth: int = 0
) -> Iterator[Launch]:
    """Yield the servers that a command starts, behind any wrapper such as `sudo` or `srun`."""
    names = [posixpath.basename(word.text) for word in words]
    if not words or names[0] in ONLY_TALKING or depth > MAX_DEPTH:
        return
    for at, word in enumerate(words):
        name, following = names[at], names[at + 1 : at + 3]
        size = 2 if [name, *following[:1]] in (["vllm", "serve"], ["-m", MODULE]) else 0
        size = 3 if [name, *following] == ["-m", "vllm.entrypoints.cli.main", "serve"] else size
        if size:
            if {"-h", "--help"}.isdisjoint(later.text.partition("=")[0] for later in words[at:]):
                entry = MODULE if following[0] == MODULE else SERVE
                head = words[max(at - (name == "-m"), 0) : at + size]
                yield Launch(entry, head, words[at + size :], variables, host)
            return
        if name in CONTAINER_TOOLS and {"run", "create"} & {*following}:
            start = at + 2 + (following[0] == "container")
            yield from in_container(_docker_run(words[start:], variables, host), depth + 1)
            return
        if re.search(r"\s", word.text) and (MENTION.search(word.text) or names[at - 1][-1:] == "c"):
            yield from _in_inner_script(word, words[at + 1 :], variables, host, depth)
        elif re.match(r"[A-Za-z_]\w*=", word.text):
            variables = {**variables, **variables_of(word)}
        elif host.mounts and name.endswith(".sh") and (script := host.read(word)):
            yield from _in_inner_script(script, words[at:], variables, host, depth)


def _in_inner_script(
    script: Word, arguments: list[Word], variables: Variables, host: Host, depth: int
) -> Iterator[Launch]:
    """Yield the servers of a script. `arguments` are its name, and then what replaces `$@`."""
    for launch in in_script(script, variables, host, depth + 1):
        words = [
            passed
            for word in launch.words
            for passed in (arguments[1:] if word.unknowns == ["$@"] and arguments[1:] else [word])
        ]
        yield dataclasses.replace(launch, words=words)


def in_container(container: Container, depth: int = 0) -> Iterator[Launch]:
    host, arguments, variables = container.host, container.arguments, container.variables
    found = list(in_command([*(container.entrypoint or ()), *arguments], variables, host, depth))
    image = host.image
    if container.entrypoint is None and image and "vllm" in image.text.lower():
        # Another image may have any entry point, so only flags are taken for the server's.
        is_official = "vllm-openai" in image.text
        if not found and (is_official or (arguments and arguments[0].text.startswith("--"))):
            notes = () if is_official else ("the image is taken to start as vLLM's own does",)
            found = [Launch(IMAGE, [image], arguments, variables, host, notes)]
    yield from found


def _docker_run(words: list[Word], variables: Variables, outer: Host) -> Container:
    given: list[tuple[str, Word]] = []
    words = list(words)
    # An unknown word ahead of a flag is further flags, and no image.
    while words[1:] and (words[0].text.startswith("-") or _is_unknown_flags(words)):
        flag, value = (word := words.pop(0)).partition("=")
        if re.match(r"-[evwp].", word.text):
            flag, value = word.part(0, 2), word.part(2).without("^=")
        if value is None and flag.text.startswith("-") and not DOCKER_SWITCH.fullmatch(flag.text):
            value = words.pop(0)
        given += [(flag.text, value)] if value else []
    mounts: dict[str, Path | Word] = {}
    container = Container(Host(outer.folder, words[0] if words else None, mounts), None, words[1:])
    for name, value in given:
        if name in ("-e", "--env"):
            inherited = {value.text: variables[value.text]} if value.text in variables else {}
            container.variables |= inherited or variables_of(value)
        elif name == "--env-file":
            container.variables |= variables_in(outer.read(value))
        elif name == "--entrypoint":
            container.entrypoint = [value] * bool(value.text)
        elif name in ("-v", "--volume"):
            mounts |= mount_of(value, outer.folder)
        elif name in ("-w", "--workdir"):
            container.host.directory = value.text
        elif name == "--gpus":
            container.host.gpus = count_devices(value.text)
    return container


def _is_unknown_flags(words: list[Word]) -> bool:
    later = (word.text for word in words[1:])
    return bool(UNKNOWN.fullmatch(words[0].text)) and any("vllm-openai" in text for text in later)


def mount_of(volume: Word, folder: Path) -> dict[str, Path | Word]:
    """Read a volume `local:inner`, with or without options, as `{inner: local}`."""
    here = {"$PWD": ".", "$(pwd)": ".", "$HOME": "~"}
    text = UNKNOWN.sub(lambda m: here.get(volume.group(m).unknowns[0], m[0]), volume.text)
    local, inner, *_ = [*text.split(":"), ""]
    is_path = local.startswith((".", "/", "~"))
    return {inner: folder / os.path.expanduser(local)} if is_path and inner else {}


def count_devices(text: str) -> int | None:
    if listed := re.search(r"device=([\w,-]+)", text):
        return len(listed[1].split(","))
    return int(text) if re.fullmatch(r"\d{1,4}", text) else None


def variables_in(file: Word | None) -> Variables:
    """Return the variables of an environment file."""
    if file is None:
        return {}
    lines = re.finditer(r"(?m)^[ \t]*(?:export )?(\w+=.*)$", file.text)
    return variables_of(*(file.group(m, 1).without(r"""(?<==)["']|["']$|\s+#.*""") for m in lines))
