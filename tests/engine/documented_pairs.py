"""Find the pairs of chat template and tool parser that a release's docs and recipes name."""

import re
from pathlib import Path

from vllm_compat.runtime.index.source_packages import source_files

TEMPLATE = re.compile(r"examples/([\w.-]+\.jinja)")
PARSER = re.compile(r"""--tool-call-parser["'\s,=-]+(\w[\w-]*)""")


def write(folder, release):
    """Write the release's example templates. Return the pairs as (file name, parser).

    Also return the recipes that name a parser for the template in the model's own repository.
    """
    pattern = r"^[^/]+/(examples/[^/]+\.jinja|docs/.*\.md|recipes/.*\.yaml)$"
    pairs, bundled = set(), []
    for path, text in source_files(release, pattern).items():
        if path.endswith(".jinja"):
            (folder / Path(path).name).write_text(text)
        else:
            for section in re.split(r"(?m)^#{2,} ", text) if path.endswith(".md") else [text]:
                pairs |= _pairs_in(section)
            if path.endswith(".yaml") and PARSER.search(text) and not TEMPLATE.search(text):
                bundled.append(Path(path).stem)
    return sorted(pairs), bundled


def _pairs_in(section):
    """Pair each template with the parser on its line, or else with the section's first."""
    own = {
        (template, parser)
        for line in section.splitlines()
        for template in TEMPLATE.findall(line)
        for parser in PARSER.findall(line)
    }
    others = set(TEMPLATE.findall(section)) - {template for template, _ in own}
    return own | {(template, first) for template in others for first in PARSER.findall(section)[:1]}
