"""What is wrong around the command: its variables, and the cards and adapters that it is given."""

import re
from collections.abc import Iterator

from vllm_compat.inputs import server_options
from vllm_compat.inputs.deployments.options import Option
from vllm_compat.inputs.deployments.reading import Deployment
from vllm_compat.inputs.deployments.words import UNKNOWN, Word
from vllm_compat.matrix.setups import PARALLEL, cards_needed
from vllm_compat_worker import protocol
from . import rewriting, successors
from .faults import Change, ServeFault, fault_at, quoted
from .parser import Parser
from .refusals import Sifted


def of_variables(
    deployment: Deployment, parser: Parser, kept: list[Option]
) -> Iterator[ServeFault]:
    for name, variable in deployment.launch.variables.items():
        if not re.fullmatch(r"VLLM_\w+", name):
            continue
        is_plain = not variable.value.unknowns and variable.value.text not in deployment.secrets
        value = variable.value.text if is_plain else variable.name.unknown(f"${name}").text
        read = parser.job.call(protocol.read_variable(name, value if is_plain else None))
        if read["error"] and is_plain:
            message = f"The value of {name} is refused when it is read: {quoted(read['error'])}"
            yield fault_at(variable.name, name, ("refused", read["error"]), message)
        if read["is_read"] or _is_expanded(variable.name, name):
            continue
        sentence, last = server_options.unread_variable(parser.version, name)
        if sentence is None:
            continue
        notices = server_options.notices(last, name) if last else []
        new = successors.for_variable(parser, name, value, notices) if last else None
        remedy = None
        if not new:
            sentence += " No successor was found, so what it asked for is not done."
        elif all(option.flag != new.flag for option in kept):
            remedy = Change(None, new, rewriting.advice(deployment, new))
        yield fault_at(variable.name, name, ("unread", last, new is None), sentence, remedy)


def _is_expanded(place: Word, name: str) -> bool:
    """Return whether the file uses the variable itself, other than to pass it on to vLLM."""
    text = re.sub(rf"""{name}["']?\s*[=:]\s*["']?\$\{{?{name}\b""", "", place.source.text)
    return bool(re.search(rf"\$[{{(]?{name}\b", text))


def of_cards(deployment: Deployment) -> Iterator[ServeFault]:
    launch, needed = deployment.launch, cards_needed(deployment)
    counts, visible = [launch.host.gpus], launch.variables.get("CUDA_VISIBLE_DEVICES")
    if visible and not visible.value.unknowns:
        counts.append(len(visible.value.text.split(",")))
    given = min((count for count in counts if count), default=needed)
    option = deployment.last(*(flag for flags in PARALLEL for flag in flags))
    spans_nodes = deployment.last("--nnodes", "-n") or re.search(r"\bray\b", deployment.source.text)
    if option and needed > given and not spans_nodes:
        message = (
            f"The command needs {needed} GPUs and is given {given}, unless it joins other nodes."
        )
        yield fault_at(option.words[0], option.name, ("cards", needed, given), message)


def of_adapters(
    deployment: Deployment, parser: Parser, sifted: Sifted, is_open: bool
) -> Iterator[ServeFault]:
    """Yield a fault for adapters without LoRA, which the parser takes and the server does not."""
    option, switch = deployment.last("--lora-modules"), deployment.last("--enable-lora")
    if option is None or option not in sifted.accepted or switch in sifted.undecided:
        return
    values = parser.parse(sifted.accepted.values())["values"]
    # An empty word names no adapter, and an unknown one may be empty, or be the missing flag.
    if not values.get("enable_lora", True) and any(option.values):
        is_sure = all(UNKNOWN.sub("", value) for value in option.values) and not is_open
        message = (
            f"The server cannot load the adapters of {option.name}, since LoRA is not enabled."
        )
        remedy = Change(None, Option("--enable-lora", ()), "Add --enable-lora.")
        yield fault_at(option.words[0], option.name, "lora", message, remedy, is_error=is_sure)
