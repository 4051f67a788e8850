"""The servers that a deployment's file starts, each with its options and its release."""

import dataclasses
import functools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import content_stamp, decode, digest
from vllm_compat.runtime.index import selection
from .forms import COMMENT, DOCKERFILE, launches_in
from .launches import Launch
from .options import MAX_OPTIONS, Option, options_of, settings_in, without_secrets
from .words import MAX_CHARACTERS, UNKNOWN, Reading, Source, Word

STDIN = "-"
PIN = re.compile(r"""(?<![\w-])vllm(?:\[[\w,]*\])?==["']?v?(\d[\w.]*|\$\{?(\w+))""")
TAG = re.compile(
    r"vllm-[\w-]*(?:openai|repo)[\w-]*:v?(\d+\.\d+(?:\.\d+)+(?:\.post\d+)?)(?![\d.]|rc)"
)
SECRET_VARIABLE = re.compile("(?i)token$|key$|secret|pass(w|$)")
MAX_SERVERS = 200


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
    secrets: frozenset[str]  # The values of variables whose names say so.
    release: str | None  # That of its image or its pin.
    notes: tuple[str, ...]
    config: Option | None  # The flag that names a config file.
    config_text: str | None  # None if that file is not at hand.
    name: str

    @functools.cached_property
    def fingerprint(self) -> str:
        files = self.source.reading.files.values()
        # The bytes too, since a patch has the file's own line ends.
        texts = [(file.fingerprint, content_stamp(Path(file.name))) for file in files]
        missing = [str(self.launch.host.missing(v)) for o in self.typed_options for v in o.paths]
        return digest(self.name, self.source.fingerprint, texts, self.notes, missing)

    @property
    def typed_options(self) -> list[Option]:
        """The options, and the flag that names the config file."""
        return [*self.options, *filter(None, [self.config])]

    @property
    def lacks_config(self) -> bool:
        return self.config is not None and self.config_text is None

    def last(self, *flags: str) -> Option | None:
        return next((option for option in reversed(self.options) if option.name in flags), None)

    def shown(self, text: str) -> str:
        """The text with its unknown parts as the file writes them."""
        word = self.source.whole.part(0, 0).saying(text)
        return UNKNOWN.sub(lambda found: word.group(found).unknowns[0], text)

    def revealed(self, text: str) -> str:
        """The text with its hidden parts too. It is for comparing, and must reach no report."""
        return self.shown(UNKNOWN.sub(lambda m: self.source.reading.hidden.get(m[0], m[0]), text))


def find_deployments(name: str, relative_to: Path) -> list[Deployment]:
    path = relative_to / os.path.expanduser(name)
    return deployments_in(_pasted() if name == STDIN else Reading().file(path).source, name)


def starts_a_server(name: str) -> bool:
    """Return whether the file has a vLLM server in it, or something that looks like one.

    A file that never says "vllm" is not parsed, so that its faults stop nobody.
    """
    if os.path.isfile(name):
        text = name + decode(Path(name).read_bytes(), "replace")
        if not re.search(r"(?im)vllm|llm_configs|^services:|^include:", text):
            return False
    try:
        return bool(find_deployments(name, Path()))
    except UsageError as error:
        if isinstance(error, NoServer) or (os.path.isfile(name) and "vllm" not in text.lower()):
            return False
        raise


@functools.cache
def _pasted() -> Source:
    if sys.stdin.isatty():
        print("Paste the command, and end with Ctrl-D.", file=sys.stderr)
    return Source(STDIN, Reading().file(Path("/dev/stdin")).text, Path())


def deployments_in(source: Source, given: str) -> list[Deployment]:
    try:
        launches = launches_in(source)
    except RecursionError:
        raise UsageError(f"{source.name} is nested too deeply.") from None
    if not launches:
        raise NoServer(
            f"{source.name} has no vLLM server in it: no `vllm serve`, no "
            "`python -m vllm.entrypoints.openai.api_server`, and no vLLM image with its own entry point."
        )
    if len(launches) > MAX_SERVERS:
        raise UsageError(f"{source.name} starts over {MAX_SERVERS} servers; split it.")
    # An image that is shared does not tell its servers apart, and their arguments do.
    heads = [
        one.head[0] if one.head[0].source is source else (one.words or one.head)[0]
        for one in launches
    ]
    places = [f"{word.source.name}:{word.line}" for word in heads]
    names = [f"{at} ({n + 1})" if at in places[:n] else at for n, at in enumerate(places)]
    return [
        _deployment(given, source, number, launch, names[number] if launches[1:] else source.name)
        for number, launch in enumerate(launches)
    ]


def _deployment(given: str, source: Source, number: int, launch: Launch, name: str) -> Deployment:
    options, notes, file = [*launch.settings, *options_of(launch.words)], [*launch.notes], None
    config = next(
        (option for option in options if option.flag == "--config" and option.values), None
    )
    if config:
        path = config.words[0].partition(config.joint)[1] if config.joint else config.words[1]
        options.remove(config)
        options += options_of(list(config.words[2:]))
        config = dataclasses.replace(config, values=config.values[:1], words=config.words[:2])
        if file := path and launch.host.read(path):
            options = [*settings_in(file), *options]
        else:
            notes.append("its config file is not at hand, so the options in that are not judged")
    if len(options) > MAX_OPTIONS:
        raise launch.head[0].refuse(f"this command has over {MAX_OPTIONS} options")
    named = launch.variables.items()
    secrets = frozenset(variable.value.text for n, variable in named if SECRET_VARIABLE.search(n))
    release = _release(source, launch.host.image, notes)
    return Deployment(
        given,
        source,
        number,
        launch,
        tuple(without_secrets(option, secrets) for option in options),
        secrets,
        release,
        tuple(notes),
        config,
        file.text if file else None,
        name,
    )


def _release(source: Source, image: Word | None, notes: list[str]) -> str | None:
    """Return the release of the image, or that which a Dockerfile installs over it, or any pin's."""
    tag = TAG.search(image.text) if image else None
    named = tag and tag[1]
    for file in dict.fromkeys([source, image.source if image else source]):
        code = re.sub(COMMENT, "", file.text) if len(file.text) <= MAX_CHARACTERS else ""
        if (pin := PIN.search(code)) and (not named or DOCKERFILE.match(code)):
            setting = pin[2] and re.search(rf"""\b{pin[2]}=["']?v?(\d[\w.]*)""", code)
            named = (setting[1] if setting else None if pin[2] else pin[1]) or named
    try:
        # With the "v", a pin that looks like a commit is not looked up as a build.
        return selection.select("vllm", [f"v{named}"])[0] if named else None
    except UsageError:
        notes.append(f"it names vLLM {named}, of which the index has no wheel")
        return None
