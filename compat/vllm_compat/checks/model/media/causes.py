"""Find what in a checkpoint's own files keeps media from working, and try mending it."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_compat.checks.fix import Fix
from vllm_compat.checks.script import Script
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Misfit
from ..engine.crash_rules import is_about_media
from ..engine.model_folder import PROCESSOR_FILES, ModelFolder
from ..engine.trial import Trial
from . import attempt as attempts
from . import scripts
from .attempt import Attempt
from .comparing import compare

MAIN_FILE, JOINT_FILE = "preprocessor_config.json", "processor_config.json"
COPY_THEM = "Copy {} from the model that this one was made from."


@dataclass
class Cause:
    layer: str
    name: str  # A file, or a key in one.
    why: str  # The end of the finding's sentence.
    fix: Fix
    # Changes with which transformers takes the media.
    mends: list[Misfit]

    @property
    def is_token(self) -> bool:
        return any(mend["file"] == "config.json" for mend in self.mends)


def report(finding: Finding, script: Script, fix: Fix, outcome: Outcome) -> None:
    finding.details["media"] = True  # The search for fixes sends only text.
    script.attach(finding, outcome)
    fix.attach(finding, outcome)
    outcome.add(finding)


def of_crash(trial: Trial, crash: Crash, what: str) -> Outcome | None:
    """The verdict, if a crash without media of ours comes from the files that describe media.

    An engine opens the processor as it starts, and may send media of its own.
    """
    subject = trial.subject
    most = {kind: count for kind, count in attempts.allowed_items(subject).items() if count}
    if not (subject.media and subject.has_own_processor and is_about_media(crash)):
        return None
    if subject.no_reference or crash is not trial.start_crash:
        return None
    in_processor = any(frame.package == "transformers" for frame in crash.frames)
    cause = unreadable_processor(trial) if in_processor else None
    if not (cause := cause or (misfit(trial, most) if most else None)):
        return None
    if cause.mends and not cause.fix.script:  # It was not what stopped the engine.
        return None
    finding = crash.as_finding("load.crash", "error", cause.layer, f"{what}: {cause.why}.")
    finding.name = cause.name
    outcome = Outcome("fail", f"{what}: {cause.why} ({crash})", details={"blame": "media-files"})
    report(finding, scripts.for_start(trial, crash), cause.fix, outcome)
    return outcome


def unreadable_processor(trial: Trial) -> Cause | None:
    """The release's transformers cannot open the processor."""
    subject = trial.subject
    call = protocol.open_processor(subject.folder, subject.trust)
    with trial.worker.job(trial.settings.timeout) as job:
        try:
            job.call(call)
        except Crash as error:
            crash = error
        else:
            return None
    if crash.involves_tokenizer:
        return None
    trial.hide_folder(crash)

    def cause(layer: str, name: str, why: str, advice: str) -> Cause:
        return Cause(layer, name, why, Fix(advice, None, None, None), [])

    if crash.type in ("ImportError", "ModuleNotFoundError"):
        why = "its processor needs a package that vLLM does not install"
        return cause("transformers", MAIN_FILE, why, f"Install what it asks for ({crash}).")
    names = sorted(path.name for path in subject.folder.glob(PROCESSOR_FILES))
    if damaged := [name for name in names if _read(subject, name) is None]:
        why = f"{damaged[0]} is damaged"
        return cause("checkpoint", damaged[0], why, COPY_THEM.format(damaged[0]))
    is_joint = any(isinstance(part, dict) for part in (_read(subject, JOINT_FILE) or {}).values())
    if MAIN_FILE not in names and not is_joint:
        why = f"the checkpoint has no {MAIN_FILE}"
        return cause("checkpoint", MAIN_FILE, why, COPY_THEM.format(MAIN_FILE))
    if MAIN_FILE not in names:
        why = f"this transformers looks for {MAIN_FILE}, which newer ones put into {JOINT_FILE}"
        return cause("transformers", MAIN_FILE, why, COPY_THEM.format(MAIN_FILE))
    if (writer := subject.overlay_pin("transformers")) and _opens_for_writer(trial):
        why = f"this transformers cannot read the {MAIN_FILE} that {writer} wrote"
        return cause("transformers", MAIN_FILE, why, COPY_THEM.format(MAIN_FILE))
    why = f"this release's transformers cannot make a processor from its {MAIN_FILE}"
    advice = f"Bring {MAIN_FILE} up to date with that of the model that this one was made from."
    return cause("checkpoint", MAIN_FILE, why, advice)


def _read(subject: ModelFolder, name: str) -> dict[str, object] | None:
    try:
        return dict(json.loads((subject.folder / name).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _opens_for_writer(trial: Trial) -> bool:
    with trial.reference_job() as job, contextlib.suppress(Crash):
        job.call(protocol.open_processor(trial.subject.folder, trial.subject.trust))
        return True
    return False


def misfit(trial: Trial, most: dict[str, int]) -> Cause | None:
    """The smallest change to the files with which transformers takes media that it now refuses."""
    if _takes_media(trial, most, []):
        return None
    for mends in _candidates(trial, most):
        if _takes_media(trial, most, mends):
            first = mends[0]
            name, found, wanted = (
                first["keys"][-1],
                *map(json.dumps, (first["found"], first["wanted"])),
            )
            if first["file"] == "config.json":
                why = f"config.json has {name} {found}, and the tokenizer's id for it is {wanted}"
            else:
                why = f"{first['file']} has {name} {found}, and the config calls for {wanted}"
            return Cause("checkpoint", name, why, _try_fix(trial, most, mends), mends)
    return None


def _takes_media(trial: Trial, most: dict[str, int], mends: list[Misfit]) -> bool:
    with contextlib.suppress(Crash, Untested), attempts.copy_of(trial, mends) as attempt:
        with attempt.trial.reference_job() as job:
            attempts.prepare(attempt, job, most)
            job.call(attempt.reference_call([]))
        return True
    return False


def _candidates(trial: Trial, most: dict[str, int]) -> Iterator[list[Misfit]]:
    """Each key by itself, in every file that has it, and then all at once."""
    subject, found = trial.subject, list[Misfit]()
    with trial.reference_job() as job, contextlib.suppress(Crash):
        found += job.call(protocol.find_misfits(subject.folder, subject.trust))
        requests = job.call(protocol.media_requests(subject.folder, subject.trust, most, False))
        ids = job.call(protocol.placeholder_ids(subject.folder, subject.trust, requests))
        found = [*_wrong_ids(subject, ids), *found]
    keys = dict.fromkeys(one["keys"][-1] for one in found)
    for key in keys:
        yield [one for one in found if one["keys"][-1] == key]
    if len(keys) > 1:
        yield found


def _wrong_ids(subject: ModelFolder, ids: dict[str, int]) -> Iterator[Misfit]:
    for kind, number in ids.items():
        names = f"{kind}_token_id", f"{kind}_token_index"
        for within in ([], ["text_config"], ["thinker_config"]):
            own, known = (
                (config.get(within[0]) or {}) if within else config
                for config in (subject.config, subject.settings)
            )
            config = own if own.keys() & names else known
            for name in names:
                if type(found := config.get(name)) is int and found != number:
                    yield Misfit(
                        file="config.json", keys=[*within, name], found=found, wanted=number
                    )


def unstated_default(trial: Trial, attempt: Attempt, most: dict[str, int]) -> Cause | None:
    """A setting that the files leave out, and for which vLLM lacks transformers' default."""
    with contextlib.suppress(Crash):
        return _unstated_sections(trial, attempt, most) or _unstated_scaling(trial, attempt, most)
    return None


def _unstated_scaling(trial: Trial, attempt: Attempt, most: dict[str, int]) -> Cause | None:
    subject = trial.subject
    if not subject.has_own_processor or "image" not in most:
        return None
    mends = attempt.ask_reference(protocol.unstated_scaling(subject.folder, subject.trust))
    if not (mends and (fix := _try_fix(trial, most, mends)).script):
        return None
    file, name = mends[0]["file"], mends[0]["keys"][-1]
    why = f"{file} has no {name}, and vLLM does not take transformers' default"
    return Cause("vllm", name, why, fix, mends)


def _unstated_sections(trial: Trial, attempt: Attempt, most: dict[str, int]) -> Cause | None:
    subject = trial.subject
    sections = attempt.ask_reference(protocol.unstated_sections(attempt.trial.reference_terms()))
    if not sections:
        return None
    within = ["text_config"] if "text_config" in subject.config else []
    text = subject.config["text_config"] if within else subject.config
    key = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
    for form in ({"mrope_interleaved": True}, {}):
        wanted = {
            "rope_type": "default",
            **(text.get(key) or {}),
            "mrope_section": sections,
            **form,
        }
        mends = [
            Misfit(file="config.json", keys=[*within, key], found=text.get(key), wanted=wanted)
        ]
        if (fix := _try_fix(trial, most, mends)).script:
            why = (
                f"config.json has no mrope_section, so transformers takes {sections} and vLLM "
                "gives an image's tokens the positions of text"
            )
            return Cause("checkpoint", "mrope_section", why, fix, mends)
    return None


def _try_fix(trial: Trial, most: dict[str, int], mends: list[Misfit]) -> Fix:
    steps = ", and ".join(map(attempts.as_words, mends))
    summary = f"{steps[0].upper()}{steps[1:]}."
    with contextlib.suppress(Crash, Untested), attempts.copy_of(trial, mends) as attempt:
        attempts.run(attempt, most)
        if not attempt.crash and (result := compare(attempt, attempt.answers)).agrees:
            summary += f" Log-probabilities are then within {result.gap:.0e} of transformers'."
            return Fix(summary, None, None, scripts.for_comparison(trial, attempt, result))
    return Fix(summary, None, None, None)


@contextlib.contextmanager
def mended(trial: Trial, attempt: Attempt, cause: Cause) -> Iterator[Attempt]:
    """The attempt's requests and options, with the mended files."""
    with attempts.copy_of(trial, cause.mends) as copy:
        copy.requests, copy.trial.options = attempt.requests, attempt.trial.options
        yield copy
