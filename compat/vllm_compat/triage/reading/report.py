"""Everything that is read from a report."""

import re

from . import command, conversations, launch, plain_errors
from .plain_errors import HTTP, LOG, QUOTE, USAGE
from .text import plain
from .tracebacks import find_failures
from .versions import find_clients, find_versions

MAX_PACKAGES = 12
OUT_OF_MEMORY = re.compile(
    r"out[ -]of[ -]memory|\boom\b|[显内]存(?:不足|不够|溢出)|爆显存", re.I | re.A
)
CHINESE, LEAST_CHINESE = re.compile("[\u4e00-\u9fff]"), 3
# Issue forms have their headings and boxes in two languages.
FORM_LINE = re.compile(r"(?m)^(?:#{1,4}|- \[.\]) [^\n]{0,200} / [^\n]{0,200}")
HTTP_ERROR = re.compile(r"openai\.|\w*(BadRequest|APIStatus|HTTP)")
SERVER = re.compile(r"vllm serve|vllm\.entrypoints\.openai|vllm-openai")


class Report:
    def __init__(self, pasted: str) -> None:
        text = plain(pasted)
        stated, raised = plain_errors.find(pasted), find_failures(text)
        # A client's exception only carries the server's answer.
        of_http = [f for f in raised if f.error and HTTP_ERROR.match(f.error.type)]
        carriers = of_http if stated[HTTP] else []
        others = [failure for failure in raised if failure not in carriers]
        self.failures = [*stated[USAGE], *others, *stated[HTTP], *carriers]
        innermost_first = (frame for failure in self.failures for frame in reversed(failure.frames))
        packages = [f.package for f in innermost_first if f.package and f.package != "python"]
        self.versions = find_versions(text, list(dict.fromkeys(packages))[:MAX_PACKAGES])
        # What may be a message, if a release turns out to have its words.
        self.quoted = [] if self.failures else [*stated[LOG], *stated[QUOTE]]
        self.flags = command.find_flags(text)
        self.adapters = command.find_adapters(text)
        self.card = command.find_card(text)
        self.writer = command.find_writer(text)
        self.has_config = bool(re.search(r'"(?:architectures|model_type)" ?:', text))
        self.is_chinese = len(CHINESE.findall(FORM_LINE.sub("", text), 0, 100_000)) >= LEAST_CHINESE
        self.clients = find_clients(text)
        self.architectures = launch.find_architectures(text)
        self.models = launch.find_models(text)
        self.model_types = launch.find_model_types(text)
        self.labels = launch.find_labels(text)
        self.options = launch.find_options(text)
        self.revisions = launch.find_revisions(text)
        self.not_rebuilt = launch.find_not_rebuilt(text)
        self.template = launch.find_template(text)
        self.conversations = conversations.find_conversations(text)
        self.capabilities = conversations.find_capabilities(text)
        self.names_vllm = "vllm" in text.lower()
        self.uses_server = bool(SERVER.search(text))
        self.speaks_of_scores = bool(launch.SCORES.search(text))
        self.speaks_of_export = bool(launch.EXPORTED.search(text))
        self.speaks_of_memory = bool(OUT_OF_MEMORY.search(text))
