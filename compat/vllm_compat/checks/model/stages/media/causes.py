"""Find what in a checkpoint's own files keeps media from working."""

import contextlib
import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.attempt import Attempt, ask
from vllm_compat.checks.change import Change, as_sentence
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script
from vllm_compat.core.crash import Crash
from vllm_compat.inputs.models import Model
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Misfit
from ...blame.engine import is_about_media
from ...miniature.folder import PROCESSOR_FILES, ModelFolder
from ...miniature.scripts import MISMATCH, starting, with_model
from ...miniature.trial import Trial
from . import sending
from .comparing import compare
from .sending import MediaRun

MAIN_FILE, JOINT_FILE = "preprocessor_config.json", "processor_config.json"
COPY_THEM = "Copy {} from the model that this one was made from."


@dataclass
class Cause:
    layer: str
    name: str  # A file, or a key in one.
    why: str  # The end of the finding's sentence.
    # Advice, or else changes with which transformers takes the media.
    advice: str | None = None
    mends: list[Misfit] = field(default_factory=list)

    @property
    def is_token(self) -> bool:
        return any(mend["file"] == "config.json" for mend in self.mends)

    def as_fault(
        self, model: Model, start: str, script: Script, crash: Crash | None = None
    ) -> Fault[None]:
        """Return the fault that has this cause. `start` begins its sentence."""
        changes = [_as_change(model, self.mends)] if self.mends else []
        return Fault(
            "load.crash" if crash else "load.wrong-result",
            crash.cause if crash else ("media", model.source, self.name),
            f"{start}: {self.why}.",
            layer=self.layer,
            name=self.name,
            crash=crash,
            error=None if crash else MISMATCH,
            script=script,
            advice=changes[0].summary if changes else self.advice,
            changes=changes,
            rule="media-files",
        )


def _as_change(model: Model, mends: list[Misfit]) -> Change:
    files: dict[str, Any] = {}
    for mend in mends:
        name, (*tables, key) = mend["file"], mend["keys"]
        saved = {} if name == "config.json" else copy.deepcopy(model.optional_json(name))
        table = files.setdefault(name, saved)
        for inner in tables:
            table = table.setdefault(inner, {})
        table[key] = mend["wanted"]
    steps = [
        f"set {'.'.join(m['keys'])} to {json.dumps(m['wanted'])} in {m['file']}" for m in mends
    ]
    return Change(as_sentence(steps), config=files.pop("config.json", {}), files=files)


def of_start_crash(trial: Trial, crash: Crash, what: str) -> Fault[None] | None:
    """Return the fault, if the files that describe media keep the engine from starting.

    An engine opens the processor as it starts, and may send media of its own.
    """
    files = trial.files
    most = {kind: count for kind, count in sending.allowed_items(files).items() if count}
    if not (files.media and files.has_own_processor and is_about_media(crash)):
        return None
    if files.no_reference or crash is not trial.start_crash:
        return None
    in_processor = any(frame.package == "transformers" for frame in crash.frames)
    cause = unreadable_processor(trial) if in_processor else None
    if not (cause := cause or (misfit(trial, most) if most else None)):
        return None
    if cause.mends and not _agrees(trial, most, cause.mends):  # It was not what stopped the engine.
        return None
    script = with_model(trial, with_tokenizer=True)
    script.add(*starting(script, trial), ending_in=crash)
    return cause.as_fault(trial.model, what, script, crash)


def unreadable_processor(trial: Trial) -> Cause | None:
    """Find why the release's transformers cannot open the processor, if it cannot."""
    files = trial.files
    crash = trial.workspace.ask(protocol.open_processor(files.folder, files.trust))
    if crash is None or crash.involves_tokenizer:
        return None
    trial.hide_folder(crash)
    if blame.is_missing_package(crash):
        why = "its processor needs a package that vLLM does not install"
        return Cause("transformers", MAIN_FILE, why, f"Install what it asks for ({crash}).")
    names = sorted(path.name for path in files.folder.glob(PROCESSOR_FILES))
    if damaged := [name for name in names if _read(files, name) is None]:
        why = f"{damaged[0]} is damaged"
        return Cause("checkpoint", damaged[0], why, COPY_THEM.format(damaged[0]))
    is_joint = any(isinstance(part, dict) for part in (_read(files, JOINT_FILE) or {}).values())
    if MAIN_FILE not in names and not is_joint:
        why = f"the checkpoint has no {MAIN_FILE}"
        return Cause("checkpoint", MAIN_FILE, why, COPY_THEM.format(MAIN_FILE))
    if MAIN_FILE not in names:
        why = f"this transformers looks for {MAIN_FILE}, which newer ones put into {JOINT_FILE}"
        return Cause("transformers", MAIN_FILE, why, COPY_THEM.format(MAIN_FILE))
    if (writer := files.overlay_pin("transformers")) and _opens_for_writer(trial):
        why = f"this transformers cannot read the {MAIN_FILE} that {writer} wrote"
        return Cause("transformers", MAIN_FILE, why, COPY_THEM.format(MAIN_FILE))
    why = f"this release's transformers cannot make a processor from its {MAIN_FILE}"
    advice = f"Bring {MAIN_FILE} up to date with that of the model that this one was made from."
    return Cause("checkpoint", MAIN_FILE, why, advice)


def _read(files: ModelFolder, name: str) -> dict[str, object] | None:
    try:
        return dict(json.loads((files.folder / name).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _opens_for_writer(trial: Trial) -> bool:
    with trial.reference_job() as job:
        return ask(job, protocol.open_processor(trial.files.folder, trial.files.trust)) is None


def misfit(trial: Trial, most: dict[str, int]) -> Cause | None:
    """Find the smallest change to the files with which transformers takes media that it now refuses."""
    if _takes_media(trial, most, []):
        return None
    for mends in _candidates(trial, most):
        if _takes_media(trial, most, mends):
            first = mends[0]
            name = first["keys"][-1]
            found, wanted = json.dumps(first["found"]), json.dumps(first["wanted"])
            if first["file"] == "config.json":
                why = f"config.json has {name} {found}, and the tokenizer's id for it is {wanted}"
            else:
                why = f"{first['file']} has {name} {found}, and the config calls for {wanted}"
            return Cause("checkpoint", name, why, mends=mends)
    return None


def _takes_media(trial: Trial, most: dict[str, int], mends: list[Misfit]) -> bool:
    with contextlib.suppress(sending.NoRoom), Attempt(), sending.copy_of(trial, mends) as sent:
        with sent.trial.reference_job() as job:
            sending.prepare(sent, job, most)
            job.call(sent.reference_call([]))
        return True
    return False


def _candidates(trial: Trial, most: dict[str, int]) -> Iterator[list[Misfit]]:
    """Yield the misfits of each key by itself, in every file that has it, and then all at once."""
    files, found = trial.files, list[Misfit]()
    with trial.reference_job() as job, Attempt():
        found += job.call(protocol.find_misfits(files.folder, files.trust))
        requests = job.call(protocol.media_requests(files.folder, files.trust, most, False))
        ids = job.call(protocol.placeholder_ids(files.folder, files.trust, requests))
        found = [*_wrong_ids(files, ids), *found]
    keys = dict.fromkeys(one["keys"][-1] for one in found)
    for key in keys:
        yield [one for one in found if one["keys"][-1] == key]
    if len(keys) > 1:
        yield found


def _wrong_ids(files: ModelFolder, ids: dict[str, int]) -> Iterator[Misfit]:
    for kind, number in ids.items():
        names = f"{kind}_token_id", f"{kind}_token_index"
        for within in ([], ["text_config"], ["thinker_config"]):
            saved, known = (
                (config.get(within[0]) or {}) if within else config
                for config in (files.config, files.settings)
            )
            config = saved if saved.keys() & names else known
            for name in names:
                if type(found := config.get(name)) is int and found != number:
                    yield Misfit(
                        file="config.json", keys=[*within, name], found=found, wanted=number
                    )


def unstated_default(trial: Trial, sent: MediaRun, most: dict[str, int]) -> Cause | None:
    """Find a setting that the files leave out, and for which vLLM lacks transformers' default."""
    with Attempt():
        return _unstated_sections(trial, sent, most) or _unstated_scaling(trial, sent, most)
    return None


def _unstated_scaling(trial: Trial, sent: MediaRun, most: dict[str, int]) -> Cause | None:
    files = trial.files
    if not files.has_own_processor or "image" not in most:
        return None
    mends = sent.ask_reference(protocol.unstated_scaling(files.folder, files.trust))
    if not (mends and _agrees(trial, most, mends)):
        return None
    file, name = mends[0]["file"], mends[0]["keys"][-1]
    why = f"{file} has no {name}, and vLLM does not take transformers' default"
    return Cause("vllm", name, why, mends=mends)


def _unstated_sections(trial: Trial, sent: MediaRun, most: dict[str, int]) -> Cause | None:
    files = trial.files
    sections = sent.ask_reference(protocol.unstated_sections(sent.trial.reference_terms()))
    if not sections:
        return None
    within = ["text_config"] if "text_config" in files.config else []
    text = files.config["text_config"] if within else files.config
    key = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
    found = text.get(key)
    for form in ({"mrope_interleaved": True}, {}):
        wanted = {"rope_type": "default", **(found or {}), "mrope_section": sections, **form}
        mends = [Misfit(file="config.json", keys=[*within, key], found=found, wanted=wanted)]
        if _agrees(trial, most, mends):
            why = (
                f"config.json has no mrope_section, so transformers takes {sections} and vLLM "
                "gives an image's tokens the positions of text"
            )
            return Cause("checkpoint", "mrope_section", why, mends=mends)
    return None


def _agrees(trial: Trial, most: dict[str, int], mends: list[Misfit]) -> bool:
    """Return whether vLLM answers as transformers does, once the files are mended."""
    with contextlib.suppress(sending.NoRoom), Attempt(), sending.copy_of(trial, mends) as sent:
        sending.run(sent, most)
        return not sent.crash and compare(sent, sent.answers).agrees
    return False
