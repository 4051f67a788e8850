"""The commands of a systemd unit."""

import re
from collections.abc import Iterator

from . import shell
from .launches import Host, Launch, in_command, variables_in
from .words import Variables, Word, variables_of

SETTING = r"(?m)^[ \t]*(?P<key>\w+)[ \t]*=[ \t]*(?P<value>(?:.*\\[ \t]*\n)*.*)"
SPECIFIER = r"%[%a-zA-Z]"


def launches_in(file: Word) -> Iterator[Launch]:
    host, variables, commands = Host(file.source.folder), Variables(), list[Word]()
    file = file.without(r"(?m)^[ \t]*[#;].*\n")
    for setting in re.finditer(SETTING, file.text):
        value = _plain(file.group(setting, "value"))
        if setting["key"] == "Environment":
            variables |= variables_of(*shell.split(value, {}))
        elif setting["key"] == "EnvironmentFile":
            variables |= variables_in(host.read(value.without("^-")))
        elif setting["key"] == "ExecStart":  # An empty one takes back those before it.
            commands = [*commands, value.without("^[-@+!:]+")] if value.text else []
    for command in commands:
        yield from in_command(shell.split(command, variables), variables, host)


def _plain(value: Word) -> Word:
    joined = value.replacing(r"\\[ \t]*\n", lambda found: value.group(found).saying(" "))
    return joined.replacing(
        SPECIFIER, lambda m: joined.group(m).part(1) if m[0] == "%%" else joined.group(m).unknown()
    )
