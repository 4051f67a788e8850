"""What to ask where a report is not settled: only what it lacks, the most deciding first."""

from collections.abc import Iterator

from . import models, scope, templates
from .case import Case
from .causes.tensors import LOADERS
from .reading.tracebacks import Failure
from .sentences import Text, sentence

# What `run` needs beside the model, to find what would show as each symptom.
FLAGS = {"tool-calls": " --tool-parser auto", "reasoning": " --reasoning-parser auto"}


def for_report(case: Case, failure: Failure | None) -> Iterator[Text]:
    report, release = case.report, case.account.packages.get("vllm")
    has_model = report.architectures or report.models or report.model_types
    symptoms = [name for name in report.symptoms if name != "crash"]
    if failure is None and not symptoms:
        yield sentence("ask-traceback") if report.symptoms else sentence("ask-what-happens")
    elif failure and (
        failure.error is None or not (failure.within("vllm") or failure.starts_at_top)
    ):
        yield sentence("ask-traceback")
    if not release:
        yield sentence("ask-versions")
    if scope.lacks_memory(report, failure) and not report.card:
        yield sentence("ask-card")
    if failure and templates.is_about_template(failure) and not report.conversations:
        yield sentence("ask-request")
    if not has_model:
        yield sentence("ask-model")
    elif not any(model.source in report.models[:1] for model in models.on_hub(case)):
        flags = "".join(flag for name, flag in FLAGS.items() if name in symptoms)
        flags += " --adapter ADAPTER_FOLDER" * ("LoRA adapters" in report.not_rebuilt)
        yield sentence("ask-check", release=case.releases.runnable("vllm") or "latest", flags=flags)
    if not (failure and any(LOADERS.fullmatch(frame.function) for frame in failure.frames)):
        yield sentence("ask-server") if report.requests else sentence("ask-request")
