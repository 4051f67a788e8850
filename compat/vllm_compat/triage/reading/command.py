"""The server's flags, options, variables and card, from a command, a script or a start-up log."""

import itertools
import re
import shlex

from vllm_compat.checks.serve.carrying import CARRIED
from vllm_compat.inputs.server_options import as_name
from vllm_compat.runtime.cards import KNOWN

MAX_FLAGS, MAX_COMMANDS = 60, 10
START = re.compile(
    r"(?:vllm serve|vllm\.entrypoints\.openai\.api_server|vllm-openai\S{0,40}|(?<!\S)args:(?= --))(?=\s)"
)
COMMAND = re.compile(r"(?:\\ ?\n|\n(?= {0,20}--)|[^\n`]){0,4000}")
# A command as a list, in JSON or in YAML.
LIST = re.compile(
    r"""\[\s{0,40}(?:"(?:\\.|[^"\\\n]){0,400}",?\s{0,40}){2,80}\]|(?:\n {0,40}- [^\n]{1,400}){2,80}"""
)
ITEM = re.compile(r""""((?:\\.|[^"\\\n])*)"|\n *- (?!")'?([^\n']*)""")
FLAG = re.compile(
    r"""(?<![!-_a-~])(--[a-z][\w.-]{0,60}|-tp|-pp|-q)(?:(?:=| {1,20})(?![-\\])('[^'\n]{0,400}'|[!-_a-~]{1,400}))?""",
    re.ASCII,
)
SHORT = {"-tp": "tensor_parallel_size", "-pp": "pipeline_parallel_size", "-q": "quantization"}
# No path, address or dotted name, which a release might open or import.
HARMLESS = re.compile(r"""(?:[\w=:,{}\[\]" -]|(?<=\d)\.(?=\d)){1,400}""", re.ASCII)
NAMING_CODE = re.compile(r"(?i)^--config$|plugin|middleware|cls|processors|template$|key|token$")
OPTIONS = (*CARRIED, "tool_call_parser", "reasoning_parser", "generation_config")
# Where options are keywords: in a call, in lm-eval's arguments, and in the server's first log line.
KEYWORDS = re.compile(
    r"(?:\bV?LLM|EngineArgs)\((?:[^()]|\([^()]{0,200}\)){0,2000}"
    r"|(?:non-default args: |args: Namespace\(|model_args[ =])[^\n]{0,9000}"
)
KEYWORD = re.compile(
    r"""(?<![\w.])(?!args\b)(\w{4,40})['"]? ?[=:] ?(?:['"]([\w-]{1,40})['"]|(?:torch\.)?([\d.]{1,12}"""
    r"|True|b?float\d\d|half)\b|(\{[^{}\n]{0,300}\}))"
)
# The engine logs what it has chosen, among much that no user gave it.
CHOSEN = re.compile(r"LLM engine \([^\n]{0,9000}")
VARIABLE = re.compile(r"""\b(VLLM_[A-Z0-9_]{1,60})['"\]]{0,2} ?[=:] ?['"]?(\w{1,40})(?![\w/:.])""")
# The compute capability and GiB of cards that have no name in a matrix.
OTHER_CARDS = {
    "v100": (7.0, 31.7), "a800": (8.0, 79.1), "3090": (8.6, 23.6), "a10g": (8.6, 22.0),
    "a40": (8.6, 44.3), "a6000": (8.6, 47.5), "4090": (8.9, 23.6), "l20": (8.9, 44.5),
    "h800": (9.0, 79.1), "h20": (9.0, 95.0), "5090": (12.0, 31.3),
}  # fmt: skip
CARDS = {name: (a + b / 10, size) for name, (_, (a, b), size, _) in KNOWN.items()} | OTHER_CARDS
CARD = re.compile(
    rf"(?i)(?:\b(?:nvidia|tesla|rtx|gpus?|cards?|on (?:an?|one)|\d ?[x×*])|显卡)[^\n]{{0,40}}?"
    rf"(?<![\w.-])({'|'.join(CARDS)})\b(?:[ (-]{{1,2}}(?:SXM\d-|PCIE-)?(\d\d) ?G)?",
    re.ASCII,
)
CAPACITY = re.compile(
    r"(?:total capaci?ty of |total_gpu_memory(?:=| \()|on device[^(\n]{0,20}\([\d.]{1,6}/)([1-9]\d{0,2}\.\d\d?) ?GiB"
)
USUAL_CAPABILITY = 8.0


def unlisted(text: str) -> str:
    """Return the text with each command that is a list written as a shell would have it."""

    def words(found: re.Match[str]) -> str:
        items = [
            (one.replace('\\"', '"') or other.strip()) for one, other in ITEM.findall(found[0])
        ]
        is_command = any(item.startswith("--") for item in items)
        quoted = (item if item.startswith("-") else shlex.quote(item) for item in items)
        return " " + " ".join(quoted) if is_command else found[0]

    return LIST.sub(words, text)


def find_flags(text: str) -> dict[str, str | None]:
    """Return the first server command's flags. A value that may not be passed on is None."""
    starts = itertools.islice(START.finditer(text), MAX_COMMANDS)
    commands = filter(None, (COMMAND.match(text, start.end()) for start in starts))
    # Prose names the command too, with the one flag that it is about.
    return max((flags_in(one[0]) for one in commands), key=lambda f: min(len(f), 2), default={})


def flags_in(words: str) -> dict[str, str | None]:
    flags: dict[str, str | None] = {}
    for found in itertools.islice(FLAG.finditer(words), MAX_FLAGS):
        flag, value = found.groups("")
        value = value.strip("'") if "{" in value else value.strip("'\"")
        is_harmless = not value or (HARMLESS.fullmatch(value) and not NAMING_CODE.search(flag))
        flags[flag.replace("_", "-")] = value if is_harmless else None
    return flags


def find_options(text: str, flags: dict[str, str | None]) -> dict[str, str | None]:
    """Return the options by name: the command's `flags`, and those of a call or of the log."""
    chosen = {
        name.replace("max_seq_len", "max_model_len"): value
        for name, value in _keywords(CHOSEN, text).items()
        if name in ("dtype", "max_seq_len", "tensor_parallel_size", "pipeline_parallel_size")
    }
    given = {name: value for name, value in _keywords(KEYWORDS, text).items() if name in OPTIONS}
    if not (flags or given):  # A client's flags, or flags in prose.
        loose = flags_in(text).items()
        flags = {flag: value for flag, value in loose if value and as_name(flag) in OPTIONS}
    return chosen | given | {SHORT.get(flag, as_name(flag)): value for flag, value in flags.items()}


def _keywords(places: re.Pattern[str], text: str) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    for place in itertools.islice(places.finditer(text), MAX_COMMANDS):
        for name, *forms in KEYWORD.findall(place[0]):
            value = "".join(forms).replace("'", '"').replace("True", "true")
            if value not in ("auto", "{}"):
                found.setdefault(name, value if HARMLESS.fullmatch(value) else None)
    return found


def find_variables(text: str) -> dict[str, str]:
    found = {pair[1]: pair[2] for pair in itertools.islice(VARIABLE.finditer(text), MAX_FLAGS)}
    return {name: value for name, value in found.items() if not NAMING_CODE.search(name)}


def find_adapters(text: str) -> dict[str, str]:
    """Return the path or hub id of each adapter, by the name that it is served under."""
    named = r"""lora[_-]modules[ =]{1,3}['"]?([\w.-]{1,80})=([\w./~-]{1,200})"""
    sent = (
        r"""LoRARequest\((?:lora_name=)?['"]([\w.-]{1,80})['"][^'")]{1,60}['"]([\w./~-]{1,200})"""
    )
    return dict(itertools.islice((*re.findall(named, text), *re.findall(sent, text)), 2))


def find_card(text: str) -> str | None:
    """Return the card as a matrix names it. A size in the log or beside the name counts most."""
    named, logged = CARD.search(text), CAPACITY.search(text)
    name = named[1].lower() if named else ""
    capability, usual = CARDS.get(name, (USUAL_CAPABILITY, 0))
    size = float(logged[1]) if logged else int(named[2]) * 0.985 if named and named[2] else usual
    alike = (k for k in KNOWN if k.partition("-")[0] == name and abs(CARDS[k][1] / size - 1) < 0.08)
    return next(alike, f"{capability:.1f}:{size:.1f}") if size >= 1 else None


def find_writer(text: str) -> str | None:
    """Return the transformers that saved the checkpoint, as its config says."""
    found = re.search(r"""transformers_version['"]?: ?['"](\d{1,2}\.\d{1,3}\.\d{1,3})""", text)
    return found and found[1]
