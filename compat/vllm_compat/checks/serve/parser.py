"""A release's own argument parser, in a job of its worker."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator

import yaml

from vllm_compat.checks import blame
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError
from vllm_compat.inputs.deployments.launches import IMAGE
from vllm_compat.inputs.deployments.options import Option
from vllm_compat.runtime.index.builds.build import readable
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import MODULE, SERVE, Call, FlagFacts, Json, Parsed

# In the place of a model that is not known, or that is beside the point.
ANY_MODEL = Option("", ("model",))
CONFIG = "config.yaml"


@contextlib.contextmanager
def job_in(workspace: Workspace) -> Iterator[Job]:
    """Yield a job in which any crash is an error, since the probes return a refusal as data."""
    try:
        with workspace.job(workspace.worker.on_cpu()) as job:
            yield job
    except Crash as crash:
        blame.rule_out_own_trouble(crash)
        raise HarnessError(f"The release's argument parser could not be asked ({crash}).") from None


class Parser:
    def __init__(self, job: Job, entry: str) -> None:
        self.job, self.entry = job, entry
        if entry == IMAGE:
            # The image went over to `vllm serve` once that took `--model`, as its users write it.
            self.entry = SERVE
            self.entry = MODULE if self.error([Option("--model", ("model",))]) else SERVE
        flags = job.call(protocol.describe_flags(self.entry))
        self.exists, self.flags = flags is not None, flags or {}
        self.version = readable(job.worker.environment.packages["vllm"])

    def arguments(self, options: Iterable[Option]) -> tuple[str, list[str], Json]:
        """Return the entry point, the words and the files with which the options are sent."""
        options = self.with_model(list(options))
        words = [word for option in options if option.setting is None for word in option.typed]
        if config := {o.flag[2:]: json.loads(o.setting) for o in options if o.setting}:
            text = yaml.safe_dump(config, sort_keys=False)
            return self.entry, [*words, "--config", CONFIG], {CONFIG: text}
        return self.entry, words, {}

    def call(self, options: Iterable[Option], validate: bool = True) -> Call[Parsed]:
        return protocol.parse_server_command(*self.arguments(options), validate)

    def parse(self, options: Iterable[Option], validate: bool = True) -> Parsed:
        return self.job.call(self.call(options, validate))

    def error(self, options: Iterable[Option], validate: bool = True) -> str | None:
        return self.parse(options, validate)["error"]

    def with_model(self, options: list[Option]) -> list[Option]:
        """Add a placeholder if the options name no model, since `vllm serve` insists on one."""
        is_named = any(not option.flag or option.name == "--model" for option in options)
        return options if is_named or self.entry != SERVE else [ANY_MODEL, *options]

    def takes(self, *options: Option) -> bool:
        """Return whether the options parse when nothing else is there."""
        return not self.error(options, validate=False)

    def full_name(self, option: Option) -> str | None:
        """Return the flag that is meant. argparse takes any beginning that no other flag shares."""
        if option.name in self.flags:
            return option.name
        longer = [flag for flag in self.flags if option.flag and flag.startswith(option.name)]
        return longer[0] if len(longer) == 1 else None

    def facts(self, option: Option) -> FlagFacts | None:
        return self.flags.get(self.full_name(option) or "")

    def regrouped(self, options: Iterable[Option]) -> Iterator[Option]:
        """Yield the options, with any words past those that a flag takes standing alone."""
        for option in options:
            facts = self.facts(option)
            takes = None if option.setting or option.joint or not facts else facts["takes"]
            if takes is None or len(option.values) <= takes:
                yield option
            else:
                values, words = option.values, option.words
                yield dataclasses.replace(option, values=values[:takes], words=words[: takes + 1])
                rest = zip(values[takes:], words[takes + 1 :], strict=True)
                yield from (Option("", (value,), (word,)) for value, word in rest)
