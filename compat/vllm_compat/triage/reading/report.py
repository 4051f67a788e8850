"""Everything that is read from a report."""

import dataclasses
import re

from . import command, launch, plain_errors, requests, symptoms
from .misfits import misfit_of, misfit_within
from .plain_errors import HTTP, LOG, QUOTE, USAGE
from .symptoms import MAX_PROSE
from .text import plain, undecorated
from .tracebacks import Failure, find_failures
from .versions import find_clients, find_versions

MAX_PACKAGES = 12
# It stands between the author's words and other people's comments.
OTHERS = "\n\n\x02\n\n"
CHINESE, LEAST_CHINESE = re.compile("[\u4e00-\u9fff]"), 3
# Issue forms have their headings and boxes in two languages.
FORM_LINE = re.compile(r"(?m)^(?:#{1,4}|- \[.\]) [^\n]{0,200} / [^\n]{0,200}")
HTTP_ERROR = re.compile(r"openai\.|\w*(BadRequest|APIStatus|HTTP)")
SERVER = re.compile(r"vllm serve|vllm\.entrypoints\.openai|vllm-openai|API server version")


class Report:
    def __init__(self, pasted: str) -> None:
        """What fails is the author's to say. Other people's comments only fill in the set-up."""
        own, _, others = pasted.partition(OTHERS)
        text, stated = plain(own), plain_errors.find(own)
        self.title = text.strip().partition("\n")[0]
        self.prose = plain(symptoms.prose_of(undecorated(own)))
        self.symptoms = symptoms.find_symptoms(self.prose)
        self.failures = _failures(text, stated)
        # What may be a message, if a release turns out to have its words.
        self.quoted = [*stated[LOG], *stated[QUOTE]]
        innermost_first = (frame for failure in self.failures for frame in reversed(failure.frames))
        packages = [f.package for f in innermost_first if f.package and f.package != "python"]
        packages = list(dict.fromkeys(packages))[:MAX_PACKAGES]
        self.versions = find_versions(plain(others), packages) | find_versions(text, packages)
        self.is_chinese = len(CHINESE.findall(FORM_LINE.sub("", text), 0, 100_000)) >= LEAST_CHINESE
        text = command.unlisted(text)
        self.flags = command.find_flags(text)
        # An error's advice names options that the reporter lacks.
        messages = [f.error.message[:40] for f in self.failures if f.error and f.error.message]
        typed = "\n".join(one for one in text.split("\n") if not any(m in one for m in messages))
        self.options = command.find_options(typed, self.flags)
        self.variables = command.find_variables(typed)
        self.served_names = launch.setting(typed, "served_model_name")
        self.requests = requests.find_requests(text)
        self.conversations = requests.find_conversations(text)
        self.adapters = command.find_adapters(text)
        self.adapter_settings = launch.find_adapter_settings(text)
        self.card = command.find_card(text)
        self.not_rebuilt = launch.find_not_rebuilt(text)
        self.sets_length = bool(re.search(r"max_(?:completion_)?tokens['\"]? ?[=:]", text))
        self.calls_offline = "SamplingParams(" in text or bool(
            re.search(r"\bllm\.generate\(", text)
        )
        text += "\n" + plain(others)
        self.writer = command.find_writer(text)
        self.clients = find_clients(text)
        self.architectures = launch.find_architectures(text)
        self.models = launch.find_models(text)
        self.model_types = launch.find_model_types(text)
        self.labels = launch.find_labels(text)
        self.revisions = launch.find_revisions(text)
        self.template = launch.find_template(text)
        self.capabilities = requests.find_capabilities(text)
        self.names_vllm = "vllm" in text.lower()
        self.uses_server = bool(SERVER.search(text))
        self.speaks_of_scores = bool(launch.SCORES.search(text))
        self.speaks_of_export = bool(launch.EXPORTED.search(text))

    def speaks_of(self, name: str | None) -> bool:
        """Return whether the reporter's own words have this name, other than to give it a value."""
        mention = rf"""(?<![\w-]){re.escape(name or "")}(?!\w|['"] ?:)"""
        return bool(name and re.search(mention, self.prose, re.ASCII))


def _failures(text: str, stated: dict[str, list[Failure]]) -> list[Failure]:
    raised = find_failures(text)
    # A client's exception only carries the server's answer.
    carriers = [f for f in raised if stated[HTTP] and f.error and HTTP_ERROR.match(f.error.type)]
    others = [failure for failure in raised if failure not in carriers]
    found = list(map(plain_errors.unwrapped, [*stated[USAGE], *others, *stated[HTTP], *carriers]))
    # The error may be retold in prose, or be broken over lines, beside a part of it.
    retold = misfit_within(" ".join(text[:MAX_PROSE].split()))
    is_whole = any(misfit_of(one.error) or (one.frames and one.error) for one in found)
    if (
        retold
        and not is_whole
        and all(not one.error or one.error.type == retold.type for one in found)
    ):
        return [dataclasses.replace(one, error=retold) for one in found or [Failure()]]
    return found
