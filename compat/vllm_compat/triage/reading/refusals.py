"""What argparse says when it refuses a command line."""

import re

from vllm_compat.checks.serve.successors import PAIRS
from .command import flags_in
from .plain_errors import USAGE
from .tracebacks import Failure

CHOICE = re.compile(
    r"argument (?P<flag>--[\w-]+)\S*: invalid choice: "
    r"(?P<quote>')?(?P<value>(?(quote)[\w., =/-]{1,80}|\d+\b))(?(quote)')(?P<rest>.*)"
)
ARGUMENT = re.compile(r"argument (?:-\w+/)?(--[\w-]+)")


def refused_in(failure: Failure) -> dict[str, str | None]:
    """Return the flags that argparse's message refuses, with their values where it has them."""
    message = failure.error.message if failure.error and failure.form == USAGE else ""
    if choice := CHOICE.match(message):
        return flags_in(f"{choice['flag']} '{choice['value']}'")
    if named := ARGUMENT.search(message):
        return {named[1]: (pairs := PAIRS.search(message.partition("[")[0])) and pairs[0]}
    return flags_in(message)
