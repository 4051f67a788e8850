"""Versions, from package listings, logs and prose."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

from packaging.version import InvalidVersion, Version

from . import names

MAX_MENTIONS = 5000
MAX_PER_PACKAGE = 3
NEARBY = 80
VERSION = (
    r"v?(?P<version>\d{1,4}(?:\.\d{1,4}){1,3}(?:\.?(?:rc|a|b)\d{1,3})?(?:[.-]?post\d{1,3})?"
    r"(?:\.?dev\d{0,9})?(?:\+[a-z0-9]{1,40}(?:\.[a-z0-9]{1,20}){0,3})?)(?!\d|\.[\dx*]|b\b)"
)
# What may stand between a name and its version. `<`, `>` and `~` make it a range, so may not.
BETWEEN = (
    r"(?:\[[\w,]{1,30}\])?(?:\.__version__(?:\)[\"']?\n)?)?[ `*'\"|]{0,60}"
    r"(?:\n?(?:的?版本号?|version|ver\.?|release)[ `*]{0,40})?"
    r"(?:===?|[:=@(,-]|is|was|是|为|用的是)?[ `*'\"|(\[]{0,60}"
)
CHANGED = r"(?:(?:was |is |got )?(?:up|down)(?:grad|dat)ed? |已?[升降]级)?"
MOVE = rf"(?:(?:from|从) ?v?[\d.]{{3,12}}(?:post\d)? ?)?{CHANGED}(?:to|到|至|->|→)"
FOLLOWING = re.compile(rf"[ ,]{{0,3}}{MOVE} {{0,3}}{VERSION}", re.IGNORECASE | re.ASCII)
FAILING = re.compile(
    r"[^.\n\d]{0,50}?(?:fail|break|broke|crash|but|since|after|但|换成|升级)"
    rf"[^.\n\d]{{0,30}}?(?<![a-z]){VERSION}",
    re.IGNORECASE | re.ASCII,
)
ENGINE_BANNER = re.compile(rf"(?:LLM engine \(|█ {{1,9}}version ){VERSION}", re.ASCII)
# An issue form has the name in a heading, and the value beneath it.
FIELD = r"(?: version| ?版本)?[^\n]{0,40}\n{1,4}[ `*\[]{0,10}"
# A field, or a client's warning, that does not say whose version it is.
UNNAMED = re.compile(
    r"(?im)(?:^[#* -]{0,6}(?:version|版本号?|your current environment)[*: ]{0,6}\n{0,3}"
    r"(?:running on \w{1,12} )?[ `*\[]{0,6}|vllm[^\n]{0,80}\byou have (?:version )?`?)(?=v?0\.)"
    + VERSION
)
IMAGE_TAG = re.compile(rf"-vllm-?{VERSION}", re.ASCII)
END_OF_CLAUSE = re.compile(r"[\n;,!?]|\.(?!\w)|\.(?![\x00-\x7f])| but | while |但")
WORKS = re.compile(
    r"(?i)\b(?:work(?:s|ed)|fine|ok(?:ay)?|no (?:problem|issue|error)s?|try|fixed|requires?|supports)\b"
    r"|(?<!不)正常|没有?问题|(?<!不)可以|试试"
)
ANY_PROJECT = re.compile(names.pattern_for(list(names.KNOWN)), re.IGNORECASE)
LISTED, STATED, UNSURE, DOUBTED = range(4)


def find_versions(text: str, packages: Iterable[str]) -> dict[str, list[str]]:
    """Return for each project the versions that may be the failure's, likeliest first.

    `packages` are import names from the tracebacks, to look for beside the projects that we know.
    """
    spellings = {names.squeezed(name): names.distribution_of(name) for name in packages}
    spellings.update(names.KNOWN)
    name, flags = names.pattern_for(list(spellings)), re.IGNORECASE | re.ASCII
    patterns = (
        rf"{name}(?:{BETWEEN}| {{0,2}}{CHANGED}(?:{MOVE}) {{0,3}}){VERSION}",
        rf"(?m:^)#{{1,4}} {name}{FIELD}{VERSION}",
        rf"(?<![\w.]){VERSION} ?(?:版本的?|的|(?:version )?of ) ?{name}",
    )
    mentions = [(LISTED, 0, "vllm", found["version"]) for found in _some(ENGINE_BANNER, text)]
    mentions += [(STATED, tag.start(), "vllm", tag["version"]) for tag in _some(IMAGE_TAG, text)]
    if "vllm" in text.lower():
        has_client = bool(find_clients(text))
        for found in _some(UNNAMED, text):
            is_of_other = "Name:" in text[max(found.start() - NEARBY, 0) : found.start()]
            if ("vllm" in found[0].lower() or not has_client) and not is_of_other:
                mentions.append((UNSURE, found.start(), "vllm", found["version"]))
    for found in (found for p in patterns for found in _some(re.compile(p, flags), text)):
        project = spellings[names.squeezed(found["name"])]
        mentions += [(rank, found.start(), project, version) for rank, version in _weigh(found)]
    versions: dict[str, list[str]] = {}
    best: dict[str, int] = {}
    for rank, _, project, spelling in sorted(mentions):
        known = versions.setdefault(project, [])
        version = _normal(spelling)
        # A version that is said to work is of use only where no other is named.
        if version and version not in known and (rank < UNSURE or best.get(project, rank) == rank):
            best.setdefault(project, rank)
            known.append(version)
    return {project: known[:MAX_PER_PACKAGE] for project, known in versions.items() if known}


def _some(pattern: re.Pattern[str], text: str) -> Iterable[re.Match[str]]:
    return itertools.islice(pattern.finditer(text), MAX_MENTIONS)


def _weigh(found: re.Match[str]) -> list[tuple[int, str]]:
    text, version = found.string, found["version"]
    before = text[max(found.start() - NEARBY, 0) : found.start()]
    after = text[found.end() : found.end() + NEARBY]
    if before.lower().endswith("as of "):  # A message's history, and nobody's installation.
        return []
    if later := FOLLOWING.match(after):
        return [(DOUBTED, version), (STATED, later["version"])]
    clause = f"{END_OF_CLAUSE.split(before)[-1]} {END_OF_CLAUSE.split(after)[0]}"
    if WORKS.search(clause):
        failing = FAILING.match(after)
        if failing and not ANY_PROJECT.search(failing[0]):
            return [(DOUBTED, version), (STATED, failing["version"])]
        return [(DOUBTED, version)]
    has_words = re.search(r"[^\W\d]", re.sub(r"\[pip3?\]", "", clause))
    return [(STATED if has_words else LISTED, version)]


def _normal(spelling: str) -> str | None:
    try:
        return str(Version(spelling))
    except InvalidVersion:
        return None


def find_clients(text: str) -> list[str]:
    """Return the known clients that the text names, with or without a version, most often first."""
    spellings = {key: name for key, name in names.KNOWN.items() if name not in names.LIBRARIES}
    pattern = re.compile(names.pattern_for(list(spellings)), re.IGNORECASE | re.ASCII)
    counts = Counter(spellings[names.squeezed(found["name"])] for found in _some(pattern, text))
    return [name for name, _ in counts.most_common()]
