"""The rules that decide what an engine's crash means, in the order in which they are asked.

`NO_VERDICT` says why a crash is no real failure. For one that is, `LAYERS` says whose it is.
"""

import re
from dataclasses import dataclass

from vllm_compat.checks import blame
from vllm_compat.checks.attempt import Attempt
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import NoVerdict, Unsupported, Untested
from vllm_compat.inputs import relatives
from vllm_compat.inputs.models import MAY_BE_ABRIDGED
from vllm_compat_worker import protocol
from ..miniature.folder import untrusted_code
from ..miniature.options import needed_options
from ..miniature.running import MODEL_PACKAGES
from ..miniature.trial import Trial

Layer = tuple[str, str]  # Whose change fixes it, and the end of the finding's sentence.
MEDIA_CODE = re.compile(
    r"processing_|feature_extraction|multimodal|transformers_utils\.processor|image|vision|audio"
)
ON_A_GPU = "The CPU's scheduler refuses this length, and a GPU's may not; try --for-gpu"


@dataclass
class TrialFailure(blame.Failure):
    trial: Trial
    # The package under whose pin even a known-good model fails.
    broken_by: str | None = None

    @property
    def is_registered(self) -> bool:
        return self.trial.model.architecture in self.trial.release["architectures"]

    @property
    def is_refused(self) -> bool:
        has_imported = bool(self.trial.options)
        return has_imported and blame.is_refusal_of_model(self.crash, self.is_registered)

    @property
    def raising_code(self) -> str:
        """The place, the statement and the conditions under which it was raised, as one text."""
        parts = [(f.module, f.function, f.code, *f.conditions) for f in self.crash.frames[-1:]]
        return " ".join(part for frame in parts for part in frame)

    def passes_through(self, *functions: str) -> bool:
        return any(frame.function in functions for frame in self.crash.frames)


def rule_out_others(trial: Trial, crash: Crash) -> None:
    """Raise, unless the crash is a real failure of this model on this release."""
    trial.hide_folder(crash)
    blame.apply(NO_VERDICT, TrialFailure(crash, trial.device, trial))


def find_layer(trial: Trial, crash: Crash, broken_by: str | None) -> tuple[str, Layer]:
    """Return the name of the rule that says whose a real failure is, and its answer."""
    failure = TrialFailure(crash, trial.device, trial, broken_by)
    return next((blame.name_of(rule), layer) for rule in LAYERS if (layer := rule(failure)))


def remote_code(failure: TrialFailure) -> NoVerdict | None:
    """The model brings code of its own, and that was not allowed to run."""
    return untrusted_code(failure.trial.files, failure.crash)


def slow_real_weights(failure: TrialFailure) -> NoVerdict | None:
    """Real weights did not finish in time."""
    if failure.crash.ending == "timeout" and failure.trial.model.real_weights:
        return Untested(f"The real weights gave {failure.crash.message}; try a longer --timeout.")
    return None


def default_config_rejected(failure: TrialFailure) -> NoVerdict | None:
    """A model's constructor, which sees only the config, turns transformers' default one down."""
    model = failure.trial.model
    is_turned_down = any(
        frame.module.startswith(MODEL_PACKAGES) and frame.function == "__init__"
        for frame in failure.crash.frames[-1:]
    )
    if is_turned_down and model.folder is None and not (model.overrides or model.options):
        return Untested(
            f"This needs a checkpoint's own config ({failure.crash}); name a checkpoint."
        )
    return None


def abridged_config(failure: TrialFailure) -> NoVerdict | None:
    """A config that came without its checkpoint lacks a key that the release reads."""
    if failure.trial.model.is_lone_config and _lacks_key(failure.crash):
        return Untested(f"The config lacks a key ({failure.crash}). {MAY_BE_ABRIDGED}")
    return None


def _lacks_key(crash: Crash) -> bool:
    is_in_config = any(f.module.endswith(".configuration_utils") for f in crash.frames[-1:])
    return crash.type == "AttributeError" and is_in_config


def release_default_config(failure: TrialFailure) -> NoVerdict | None:
    """The config is the release's own default or a relative's, which may not make a whole model."""
    if failure.trial.files.full_config.get(protocol.STAND_IN_CONFIG):
        return Untested(
            f"transformers has no config for it, and a made-up one does not run ({failure.crash}); "
            "name a checkpoint."
        )
    return None


def cpu_scheduler(failure: TrialFailure) -> NoVerdict | None:
    """The user's batch is shorter than a prompt, which only the CPU may refuse."""
    if "max_num_batched_tokens" in failure.trial.model.options:
        return cpu_only_refusal(failure.trial, failure.crash)
    return None


def cpu_only_refusal(trial: Trial, crash: Crash) -> Untested | None:
    """Return why there is no verdict, if the CPU's scheduler refused what a GPU's may not.

    On the CPU, chunked prefill is often off, and then a batch must hold the longest prompt.
    """
    conditions = " ".join(crash.frames[-1].conditions) if crash.frames else ""
    is_left_open = "enable_chunked_prefill" not in trial.model.options
    if trial.workspace.gpu is None and is_left_open and "chunked_prefill" in conditions:
        return Untested(f"{ON_A_GPU} ({crash}).")
    return None


def our_option_refused(failure: TrialFailure) -> NoVerdict | None:
    """The release refuses the options that we chose, and does not refuse the user's alone so."""
    trial, crash = failure.trial, failure.crash
    if not (failure.is_refused and failure.is_registered):
        return None
    options = {**needed_options(trial.files, trial.release["options"]), **trial.model.options}
    alone = trial.workspace.ask(protocol.own_length(trial.files.folder, options))
    if isinstance(alone, Crash):
        trial.hide_folder(alone)
        if alone.cause == crash.cause:
            return None
    return Untested(f"The release refuses an option that we chose; set it yourself ({crash}).")


def our_batch_refused(failure: TrialFailure) -> NoVerdict | None:
    """An image or a sound does not fit a batch, whose size the user did not choose."""
    trial = failure.trial
    if trial.depends_on_batch and "max_num_batched_tokens" not in trial.model.options:
        return Untested(
            f"The batch that we chose is too small; set max_num_seqs ({failure.crash})."
        )
    return None


def release_refuses(failure: TrialFailure) -> NoVerdict | None:
    """It was raised on purpose, while vLLM built its config or looked for the model's class."""
    wants_processor = failure.trial.files.lacks_processor and "process" in failure.raising_code
    if failure.is_refused and not wants_processor:
        return Unsupported(failure.crash.summary)
    return None


def missing_processor(failure: TrialFailure) -> NoVerdict | None:
    """It needs a key or a processor file that published checkpoints have, and we cannot make up."""
    files, crash = failure.trial.files, failure.crash
    is_default = files.model.folder is None
    if (files.lacks_processor or files.media) and not files.has_own_processor:
        # With a config of the user's and a processor that opens, the rest of the model is theirs.
        is_ours = is_default or bool(files.no_processor) or not files.media
        is_ours = is_ours or is_about_media(crash) or crash.involves_tokenizer
    else:
        is_ours = is_default and (
            _lacks_key(crash) or any(".processing_" in f.module for f in crash.frames)
        )
    if is_ours:
        return Untested(
            f"This needs a checkpoint's own config and processor files ({crash}); "
            "name a checkpoint, or a folder that has them."
        )
    return None


def is_about_media(crash: Crash) -> bool:
    """Return whether it passed through a processor, or the code that hands media to a model."""
    return any(MEDIA_CODE.search(f"{frame.module} {frame.function}") for frame in crash.frames)


def generated_tokenizer(failure: TrialFailure) -> NoVerdict | None:
    """The release refuses the tokenizer that we generated, or looks for a file in its place."""
    files, crash = failure.trial.files, failure.crash
    is_about_tokenizer = crash.involves_tokenizer or "tokeniz" in failure.raising_code.lower()
    wants_file = f"{files.model.source}/" in crash.message
    if files.has_generated_tokenizer and (wants_file or (crash.deliberate and is_about_tokenizer)):
        return Untested(
            f"This needs a checkpoint's own tokenizer ({crash}); "
            "name a checkpoint, or add its tokenizer's files to the folder."
        )
    return None


def default_tensor_names(failure: TrialFailure) -> NoVerdict | None:
    """vLLM follows the tensor names of published checkpoints, which transformers may spell anew."""
    model = failure.trial.model
    is_default = not (model.has_weights or model.overrides or model.options)
    if relatives.of(model.architecture).saves_published_names:
        return None
    if is_default and failure.is_registered and failure.passes_through("load_weights"):
        return Untested(
            f"This needs a checkpoint's own tensor names ({failure.crash}); "
            "name a checkpoint that has weights."
        )
    return None


def unusable_default_config(failure: TrialFailure) -> NoVerdict | None:
    """transformers cannot run its own default config either."""
    trial, files = failure.trial, failure.trial.files
    # With overrides, the user asks about just that config.
    if files.model.folder or files.model.overrides:
        return None
    trouble = files.config_error
    if not (trouble or files.no_reference):
        trouble = trial.reference_crash([4, 5, 6])
    if trouble:
        return Untested(
            f"transformers cannot run its own default config on text ({trouble}); "
            "name a checkpoint."
        )
    return None


def unfaithful_miniature(failure: TrialFailure) -> NoVerdict | None:
    """transformers could not build the miniature, so its sizes and tensors were never tried."""
    files = failure.trial.files
    # A release that gets so far has read the config with a class of its own.
    is_building = failure.passes_through("load_model", "forward")
    if files.no_reference and not files.has_faulty_config and is_building:
        return Untested(
            f"No faithful miniature can be made: {files.no_reference}; "
            "try --real-weights, or a newer --transformers."
        )
    return None


NO_VERDICT = (
    *blame.RULES,
    remote_code,
    slow_real_weights,
    release_default_config,
    default_config_rejected,
    abridged_config,
    cpu_scheduler,
    our_option_refused,
    our_batch_refused,
    release_refuses,
    missing_processor,
    generated_tokenizer,
    default_tensor_names,
    unusable_default_config,
    unfaithful_miniature,
)


def broken_pins(failure: TrialFailure) -> Layer | None:
    """Even a known-good model fails under the user's pins."""
    if failure.broken_by:
        return failure.broken_by, ": these pins break the release even for a known-good model"
    return None


def unreadable_config(failure: TrialFailure) -> Layer | None:
    """The release's transformers cannot read the config, or build a model from it."""
    files = failure.trial.files
    if files.config_error is None:
        return None
    if files.config_error.frames[-1].module.endswith("configuration_auto"):
        return "transformers", ": this transformers does not know the model type"
    if writer := files.overlay_pin("transformers"):
        return "transformers", f": this transformers cannot read the config that {writer} wrote"
    return "checkpoint", ": transformers cannot build a model from its config either"


def unreadable_tokenizer(failure: TrialFailure) -> Layer | None:
    """The release's transformers cannot read the tokenizer."""
    trial = failure.trial
    if failure.crash.involves_tokenizer:
        opened = trial.workspace.ask(protocol.open_tokenizer(trial.files.folder, trial.files.trust))
        if isinstance(opened, Crash):
            return "checkpoint", ": this release's transformers cannot read its tokenizer"
    return None


def further_package(failure: TrialFailure) -> Layer | None:
    """vLLM's code for the model imports a package that is not installed with it."""
    crash = failure.crash
    is_in_model = any(frame.module.startswith(MODEL_PACKAGES) for frame in crash.frames[-1:])
    if is_in_model and blame.is_missing_package(crash):
        return "vllm", ": its code for this model needs a further package, which you must install"
    return None


def wrong_tensors(failure: TrialFailure) -> Layer | None:
    """transformers cannot load the weights either, or finds a tensor missing or to spare."""
    trial, files = failure.trial, failure.trial.files
    if files.no_reference or not (files.tensor_changes or files.model.real_weights):
        return None
    with trial.reference_job() as job, Attempt() as attempt:
        report = trial.loading_report(job)
    if attempt.crash:
        return "checkpoint", ": transformers cannot load its weights either"
    if report["missing"]:
        return "checkpoint", f": the weights lack {report['missing'][0]}"
    if report["unexpected"] and failure.passes_through("load_weights"):
        name, architecture = report["unexpected"][0], files.model.architecture
        return "checkpoint", f": the weights have {name}, which {architecture} does not"
    return None


def vllm_fault(failure: TrialFailure) -> Layer | None:
    """No other rule explains it."""
    files = failure.trial.files
    if files.no_reference:
        return "vllm", ""
    if files.model.folder is None:
        return "vllm", " with transformers' default config, which a real checkpoint may add to"
    return "vllm", ", although transformers builds the same model"


LAYERS = (
    broken_pins,
    unreadable_config,
    unreadable_tokenizer,
    further_package,
    wrong_tensors,
    vllm_fault,
)
