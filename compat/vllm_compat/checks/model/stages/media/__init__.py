"""With generated images or sounds in the prompt, vLLM answers as transformers does."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace

from vllm_compat.checks import blame
from vllm_compat.checks.attempt import Attempt
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import NoUsableGpu, Untested
from vllm_compat.inputs.models import MAY_BE_ABRIDGED
from vllm_compat_worker import protocol
from ...answers import Answer, Gap, Held, NotApplicable, Note
from ...blame.engine import TrialFailure, our_option_refused, remote_code, slow_real_weights
from ...miniature.scripts import MISMATCH
from ...miniature.trial import Trial
from ...stage import Stage, Subject
from . import causes, comparing, sending
from .causes import Cause
from .comparing import NAMES, Comparison
from .sending import MediaRun

NAME_A_CHECKPOINT = "name a checkpoint that has its processor and tokenizer"
TRY_BY_HAND = "try another release, or compare them yourself"
ANOTHER_RELEASE = (
    "Try another release, or serve only text: set limit_mm_per_prompt to 0 for these media."
)
LENGTH_TEST = re.compile(r"max_(model|prompt)_len")
NO_VERDICT = (*blame.RULES, remote_code, slow_real_weights, our_option_refused)


def run(kind: str, subject: Subject) -> Iterator[Answer]:
    trial = subject.trial
    files, count = trial.files, sending.allowed_items(trial.files).get(kind)
    if count is not None and files.model_class:
        with trial.text_reference_job() as job:
            count = count if job.call(protocol.media_taken(files.model_class, [kind])) else None
    not_compared = f"{'Images were' if kind == 'image' else 'Audio was'} not compared"
    is_only_input = trial.is_encoder_decoder and (trial.model.kind, kind) == ("generate", "audio")
    if not count:
        if is_only_input:
            raise Untested("Its only input is audio, and it could be sent none.")
        if count == 0:
            yield Note(f"{not_compared.lower()}: the options switch that input off")
        yield NotApplicable()
    elif trial.model.kind != "generate":
        yield Gap(f"{not_compared}: only generative models are sent any.")
    else:
        try:
            for answer in MediaCheck(trial, kind, count).answers():
                if is_only_input and isinstance(answer, Held):
                    yield Held(name="arithmetic")
                yield answer
        except NoUsableGpu:
            raise
        except Untested as stop:
            # With a processor of ours, we know no more about the user's media than before.
            status = "untested" if files.has_own_processor or is_only_input else None
            why = str(stop).removesuffix(".")
            yield Gap(f"{not_compared}: {why[0].lower()}{why[1:]}.", status, rule=stop.rule)


class MediaCheck:
    """Sends one kind of media to a trial's model, and judges what came back. Raises `Untested`."""

    def __init__(self, trial: Trial, kind: str, count: int) -> None:
        self.trial, self.files, self.kind = trial, trial.files, kind
        self.name, self.most = NAMES[kind], {kind: count}

    def answers(self) -> Iterator[Answer]:
        if why := self.files.no_reference:
            raise Untested(f"{why}; {TRY_BY_HAND}")
        if why := self.files.no_processor:
            raise Untested(f"no processor could be made ({why}); {NAME_A_CHECKPOINT}")
        with sending.copy_of(self.trial, []) as sent:
            with Attempt() as preparing:
                sending.run(sent, self.most)
            if preparing.crash:
                sent.trial.hide_folder(preparing.crash)
                yield from self._without_prompts(preparing.crash)
                return
            yield from map(Note, sent.notes)
            yield from map(Gap, sent.left_out)
            if sent.crash:
                yield self._crashed(sent)
                return
            with Attempt() as reference:
                result = comparing.compare(sent, sent.answers)
            if reference.crash:  # vLLM answers, and transformers does not.
                sent.trial.hide_folder(reference.crash)
                yield from self._misfit(sent, self._why_refused(reference.crash), reference.crash)
            elif result.agrees:
                yield from self._agreed(sent, result)
            else:
                yield from self._differs(sent, result)

    def _why_refused(self, refusal: Crash) -> Cause:
        cause = causes.misfit(self.trial, self.most) if self.files.has_own_processor else None
        if cause is None:
            raise self._no_answer(refusal)
        return cause

    def _no_answer(self, crash: Crash) -> Untested:
        if self.files.has_own_processor:
            return Untested(f"transformers gives no answer ({crash}); {TRY_BY_HAND}")
        return Untested(
            f"transformers gives no answer with the generated processor ({crash}); {NAME_A_CHECKPOINT}"
        )

    def _without_prompts(self, refusal: Crash) -> Iterator[Answer]:
        """transformers' processor fails by itself, and vLLM may fill in what the files leave out."""
        trial = self.trial
        if self.files.has_own_processor and (cause := causes.unreadable_processor(trial)):
            with sending.copy_of(trial, []) as sent:  # Some engines open it only when they must.
                sending.run_blindly(sent, self.kind)
                if sent.crash and sent.crash.type == refusal.type:
                    yield self._crashed(sent, cause)
                    return
        cause = self._why_refused(refusal)
        with sending.copy_of(trial, cause.mends) as mended, sending.copy_of(trial, []) as sent:
            with trial.reference_job() as job:
                sending.prepare(mended, job, self.most)
            sent.requests, sent.trial.options = mended.requests, mended.trial.options
            with trial.workspace.job() as job:
                sending.send(sent, job)
            yield from (
                [self._crashed(sent, cause)] if sent.crash else self._misfit(sent, cause, refusal)
            )

    def _crashed(self, sent: MediaRun, cause: Cause | None = None) -> Fault[None]:
        trial, crash = self.trial, sent.crash
        assert crash is not None
        failure = TrialFailure(crash, trial.device, sent.trial)
        blame.apply(NO_VERDICT, failure)
        if crash.is_refusal and sent.failing and LENGTH_TEST.search(failure.raising_code):
            raise Untested(f"vLLM's prompt does not fit the context ({crash}); raise max_model_len")
        if blame.is_missing_package(crash):
            raise Untested(f"vLLM needs a further package ({crash}); add it, and use --python")
        # An import that fails has nothing to do with the processor's settings.
        is_import = crash.type in ("ImportError", "ModuleNotFoundError")
        if not (self.files.has_own_processor or is_import):
            raise Untested(
                f"vLLM stops with the generated processor ({crash}); {NAME_A_CHECKPOINT}"
            )
        what = f"The engine runs text, then fails on {self.name}"
        script = comparing.script_for_sending(trial, sent, [sent.failing], crash)
        if cause := cause or causes.misfit(trial, self.most):
            return cause.as_fault(trial.model, what, script, crash)
        if not (sent.failing or is_import):
            raise Untested(f"the engine does not start with room for any ({crash}); {TRY_BY_HAND}")
        with Attempt() as reference:
            sent.ask_reference(sent.reference_call([]))
        if reference.crash:
            raise self._no_answer(reference.crash)
        is_chat = any(request["is_chat"] for request in sent.failing)
        layer, advice = "vllm", ANOTHER_RELEASE
        message = f"{what}{' in a chat' * is_chat}, although transformers takes the same."
        if is_chat and not sent.failing[0]["is_templated"]:
            layer, message = "checkpoint", f"{what} in a chat: its template has no place for them."
            advice = "Copy the chat template from the model that this one was made from."
        return Fault.of_crash(
            "load.crash", crash, message, layer=layer, script=script, advice=advice
        )

    def _misfit(self, sent: MediaRun, cause: Cause, refusal: Crash) -> Iterator[Answer]:
        """vLLM answers from files that do not fit each other. The mended ones have the right answer."""
        trial = self.trial
        with sending.copy_of(trial, cause.mends) as mended, Attempt() as reference:
            mended.requests, mended.trial.options = sent.requests, sent.trial.options
            result = comparing.compare(mended, sent.answers)
        if reference.crash:
            raise self._no_answer(reference.crash)
        if not result.agrees:
            script = comparing.script_for_comparison(trial, sent, result, mended)
            yield cause.as_fault(trial.model, f"With {self.name}, {result.difference}", script)
            return
        start = f"This release takes {self.name}, and transformers refuses them"
        script = comparing.script_for_refusal(trial, sent, refusal)
        fault = replace(cause.as_fault(trial.model, start, script), error=refusal.summary)
        # A wrong id marks other tokens as the image for whatever trains or runs the model.
        yield fault if cause.is_token else replace(fault, severity="warning", changes=())
        yield from self._agreed(sent, result)

    def _differs(self, sent: MediaRun, result: Comparison) -> Iterator[Answer]:
        trial, model, name = self.trial, self.trial.model, self.name
        script = comparing.script_for_comparison(trial, sent, result)
        # With this mended, the same processor gives the right answers, so it is not the processor's.
        cause = causes.unstated_default(trial, sent, self.most)
        if cause and model.folder is None:
            yield Note(f"for {name}, the default config was given transformers' {cause.name}")
            yield Held(f"With {name} they agree too.")
        elif cause and model.is_lone_config:
            yield Gap(f"With {name} they differ, since {cause.why}. {MAY_BE_ABRIDGED}")
        elif cause:
            yield cause.as_fault(model, f"With {name}, {result.difference}", script)
        elif (apart := sending.gap_between_twins(sent)) > result.allowed:
            yield from self._varies(apart, script)
        elif not self.files.has_own_processor:  # It may be a real fault.
            why = f"{result.difference}, which may come from the generated processor"
            yield Gap(f"With {name}, {why}; {NAME_A_CHECKPOINT}.", "untested")
        elif trial.device == "cpu" and result.sees_ahead and not result.miscounted:
            raise Untested(
                f"{result.difference}, which may be because the CPU's attention does not let an "
                "image's tokens see each other; use a GPU"
            )
        else:
            where = " in a chat" if sent.requests[result.worst]["is_chat"] else ""
            message = f"For {model.architecture} with {name}{where}, {result.difference}."
            yield Fault(
                "load.wrong-result",
                (model.architecture, name),
                message,
                error=MISMATCH,
                script=script,
                advice=ANOTHER_RELEASE,
            )

    def _varies(self, apart: float, script: Script) -> Iterator[Answer]:
        """Equal requests get different answers, which no processor explains."""
        architecture, name = self.trial.model.architecture, self.name
        message = (
            f"For {architecture} with {name}, two equal requests get log-probabilities that "
            f"differ by {apart:.2g}."
        )
        cause = architecture, name, "varies"
        fault: Fault[None] = Fault(
            "load.wrong-result",
            cause,
            message,
            error=MISMATCH,
            script=script,
            advice=ANOTHER_RELEASE,
        )
        if self.trial.device != "cpu" or self.trial.choices.get("engine") != "V0":
            yield fault
            return
        yield replace(fault, severity="warning", message=f"{message} That is on the first engine.")
        raise Untested("the first engine's answers vary, and a GPU may run the second; use one")

    def _agreed(self, sent: MediaRun, result: Comparison) -> Iterator[Answer]:
        sentence = f"With {self.name}, log-probabilities are within {result.gap:.0e}."
        yield Held(sentence, comparing.script_for_comparison(self.trial, sent, result))
        if result.is_causal:
            yield Gap(
                "On this device the release lets an image's tokens see only earlier ones, where "
                "transformers lets them see each other. Images were compared in the release's way."
            )
        for answer, expected in zip(result.answers, result.expected, strict=True):
            theirs, ours = len(answer["prompt"]), len(expected["prompt"])
            # One is a start token, which templates and callers both add.
            if abs(theirs - ours) > 1:
                yield Note(
                    f"around the same placeholders, vLLM's prompt has {theirs} tokens and "
                    f"transformers' has {ours}; both models were given vLLM's"
                )
                break


def _stage(kind: str) -> Stage:
    return Stage(
        NAMES[kind],
        functools.partial(run, kind),
        applies=lambda subject: subject.is_direct("load"),
        needs=("engine-run", "arithmetic"),
    )


IMAGES, AUDIO = _stage("image"), _stage("audio")
