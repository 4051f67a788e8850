"""Tell a deployment's form by its content, and list the servers that it starts."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import decode, digest
from vllm_compat.inputs import server_options
from vllm_compat.runtime.index import selection
from vllm_compat_worker.protocol import SERVE
from . import compose, dockerfile, kubernetes, shell, systemd
from .documents import Node, documents_in
from .launches import MENTION, Host, Launch, in_container, in_script, read_source
from .options import Option, options_of, settings_in, without_secrets
from .words import UNKNOWN, Source, Word

STDIN = "-"
COMMENT = r"(?m)^[ \t]*#.*"
DOCKERFILE = re.compile(r"(?i)\s*(ARG\s[^\0]*?^)?FROM\s", re.MULTILINE)
YAML = re.compile(r"""\s*(---|\{\s*"|["']?[\w.-]+["']?:(\s|$))""")
PIN = re.compile(r"""(?<![\w-])vllm(?:\[[\w,]*\])?==["']?v?(\d[\w.]*|\$\{?(\w+))""")
TAG = re.compile(r"vllm-openai[\w-]*:v?(\d+\.\d+(?:\.\d+)+(?:\.post\d+)?)(?![\d.]|rc)")
MAX_SERVERS, MAX_OPTIONS = 200, 500


class NoServer(UsageError):
    pass


@dataclass(frozen=True, eq=False)
class Deployment:
    """One server that a file starts."""

    given: str  # Its file, as the user named it.
    source: Source
    number: int  # Among that file's servers.
    launch: Launch
    options: tuple[Option, ...]  # Those of its config file first.
    secrets: frozenset[str]
    release: str | None  # That of its image or its pin.
    notes: tuple[str, ...]
    missing_config: Word | None  # The path of a config file that is not at hand.
    name: str

    @functools.cached_property
    def fingerprint(self) -> str:
        words = [*self.launch.head, *(word for option in self.options for word in option.words)]
        words += [variable.name for variable in self.launch.variables.values()]
        files = {word.source.name: word.source.text for word in words}
        typed = [option.typed for option in self.options]
        values = [variable.value.text for variable in self.launch.variables.values()]
        return digest(self.name, files, (typed, values), self.notes, self.source.line_ending)

    def last(self, *flags: str) -> Option | None:
        return next((option for option in reversed(self.options) if option.name in flags), None)

    def shown(self, text: str) -> str:
        """The text with its unknown parts as the file writes them."""
        word = self.source.whole.part(0, 0).saying(text)
        return UNKNOWN.sub(lambda found: word.group(found).unknowns[0], text)


def find_deployments(name: str, relative_to: Path) -> list[Deployment]:
    source = _pasted() if name == STDIN else read_source(relative_to / os.path.expanduser(name))
    return deployments_in(source, name)


def starts_a_server(name: str) -> bool:
    """Return whether the file has a vLLM server in it.

    A file that never says "vllm" is not parsed, so that its faults stop nobody.
    """
    if os.path.isfile(name):
        if "vllm" not in (name + decode(Path(name).read_bytes(), "replace")).lower():
            return False
    try:
        return bool(find_deployments(name, Path()))
    except NoServer:
        return False


@functools.cache
def _pasted() -> Source:
    if sys.stdin.isatty():
        print("Paste the command, and end with Ctrl-D.", file=sys.stderr)
    return Source(STDIN, read_source(Path("/dev/stdin")).text, Path())


def deployments_in(source: Source, given: str) -> list[Deployment]:
    try:
        launches = list(_launches(source))
    except RecursionError:
        raise UsageError(f"{source.name} is nested too deeply.") from None
    if not launches:
        raise NoServer(
            f"{source.name} has no vLLM server in it: no `vllm serve`, no "
            "`python -m vllm.entrypoints.openai.api_server`, and no vLLM image with its own entry point."
        )
    if len(launches) > MAX_SERVERS:
        raise UsageError(f"{source.name} starts over {MAX_SERVERS} servers; split it.")
    return [_deployment(given, source, launches, number) for number in range(len(launches))]


def _launches(source: Source) -> Iterator[Launch]:
    file, host, code = source.whole, Host(source.folder), re.sub(COMMENT, "", source.text)
    if re.search(r"(?m)^\s*\[Service\]", code):
        yield from systemd.launches_in(file)
    elif DOCKERFILE.match(code):
        yield from in_container(dockerfile.container_in(file))
    elif YAML.match(code) or source.name.lower().endswith((".yaml", ".yml")):
        yield from _in_yaml(documents_in(file), host)
    else:
        yield from in_script(shell.as_pasted(file), {}, host)


def _in_yaml(documents: list[Node], host: Host) -> list[Launch]:
    containers = [found for document in documents for found in compose.containers_in(document)]
    containers += kubernetes.containers_in(documents)
    if launches := [launch for container in containers for launch in in_container(container)]:
        return launches
    texts = (
        node for document in documents for node in document.walk() if MENTION.search(node.text)
    )
    if launches := [one for n in texts if n.word for one in in_script(n.word, {}, host)]:
        return launches
    if len(documents) == 1 and _is_config(keys := [key for key, _ in documents[0].pairs()]):
        return [Launch(SERVE, keys[:1], [], {}, host)]
    return []


def _is_config(keys: list[Word]) -> bool:
    """Whether at least half of the keys are flags of some release."""
    (latest,) = selection.select("vllm", ["latest"])
    flags = {server_options.as_flag(key.text) for key in keys}
    unknown = [flag for flag in flags if not server_options.has(latest, flag)][:MAX_OPTIONS]
    never = [flag for flag in unknown if not server_options.last_before(latest, flag)]
    return bool(flags) and len(never) * 2 <= len(flags)


def _deployment(given: str, source: Source, launches: list[Launch], number: int) -> Deployment:
    launch, secrets = launches[number], set[str]()
    options, notes, missing = options_of(launch.words), [*launch.notes], None
    config = next(
        (option for option in options if option.flag == "--config" and len(option.words) > 1), None
    )
    if launch.entry == SERVE and len(launch.head) == 1:
        options = list(settings_in(source.whole))
    elif config:
        options.remove(config)
        options += options_of(list(config.words[2:]))
        if file := launch.host.read(config.words[1]):
            options = [*settings_in(file), *options]
        else:
            missing = config.words[1]
            notes.append("its config file is not at hand, so the options in that are not judged")
    if len(options) > MAX_OPTIONS:
        raise launch.head[0].refuse(f"this command has over {MAX_OPTIONS} options")
    options = [without_secrets(option, secrets) for option in options]
    secrets.update(
        variable.value.text
        for name, variable in launch.variables.items()
        if re.search("(?i)token$|key$|secret|password", name)
    )
    release = _release(source, launch, notes)
    notes += _unread(source, launches) if number == 0 else []
    places = [f"{other.head[0].source.name}:{other.head[0].line}" for other in launches]
    name = places[number] if launches[1:] else source.name
    if name in places[:number]:
        name += f" ({number + 1})"
    return Deployment(
        given,
        source,
        number,
        launch,
        tuple(options),
        frozenset(secrets),
        release,
        tuple(notes),
        missing,
        name,
    )


def _release(source: Source, launch: Launch, notes: list[str]) -> str | None:
    image, code = launch.host.image, re.sub(COMMENT, "", source.text)
    named = None
    if pin := PIN.search(code):
        setting = pin[2] and re.search(rf"""\b{pin[2]}=["']?v?(\d[\w.]*)""", code)
        named = setting[1] if setting else None if pin[2] else pin[1]
    if image and (tag := TAG.search(image.text)) and (not named or not DOCKERFILE.match(code)):
        named = tag[1]
    try:
        return selection.select("vllm", [named])[0] if named else None
    except UsageError:
        notes.append(f"it names vLLM {named}, of which the index has no wheel")
        return None


def _unread(source: Source, launches: list[Launch]) -> list[str]:
    """Return a note on commands in places that are not followed, such as a here-document."""
    read = {word.line for launch in launches for word in launch.head}
    starts = (
        found.start()
        for found in re.finditer(rf"{COMMENT}|(?:{MENTION.pattern})(?=.* --)", source.text)
        if found[0].lstrip()[:1] != "#"
    )
    lines = [str(line) for line in dict.fromkeys(map(source.line_of, starts)) if line not in read]
    note = f"what looks like a server's command on line {', '.join(lines)} was not read as one"
    return [note] if lines else []
