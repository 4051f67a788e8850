"""Why vLLM's result for a text is not sentence-transformers', and what may mend that."""

import math
import operator
from dataclasses import dataclass, field

from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script, assertion, folder_code
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.sentence_models import ACTIVATION_KEYS, further_modules, modules_of
from vllm_compat_worker.comparing import direction
from vllm_compat_worker.protocol import Json, SentenceModel
from ..miniature.scripts import with_model
from ..miniature.trial import Trial
from ..stage import Subject

NO_MODULE = "AssertionError: a module of the model is missing"
TOO_LONG = "AssertionError: vLLM reads more of a text than sentence-transformers"
TOKENIZING = "sentence_bert_config.json"
# The keys by which versions before 5.4 say each mode of pooling.
OLD_MODE_KEYS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
WORSE = "Search results get worse, and stored vectors no longer match."


@dataclass(frozen=True)
class Cause:
    # The file or setting at fault.
    name: str
    message: str
    advice: str
    changes: list[Change] = field(default_factory=list)
    is_error: bool = True


def missing_module(subject: Subject) -> Fault[None] | None:
    """Return the fault of a model that was copied without the folders beneath it."""
    model = subject.model
    for module in (m for m in modules_of(model) if m.kind in ("Pooling", "Dense")):
        files = ["config.json"]
        if module.kind == "Dense" and model.has_weights and not model.on_hub:
            files.append("*model.*")
        for name in (f"{module.path}/{name}" for name in files):
            if not (module.path.startswith(("/", "..")) or model.has(name)):
                check = f"any({folder_code(model, with_weights=False)}.glob({name!r}))"
                script = Script.in_environment(subject.workspace.environment)
                return Fault(
                    "pooling.wrong-result",
                    (model.source, name),
                    f"modules.json lists a {module.kind} step, and {name} is missing. vLLM starts "
                    f"all the same, and cannot take that step as it was trained. {WORSE}",
                    layer="checkpoint",
                    name=module.path,
                    error=NO_MODULE,
                    script=script.add(assertion(check, NO_MODULE)),
                    advice=f"Copy the folder {module.path} from where the model was saved.",
                )
    return None


def of_difference(
    model: Model, facts: SentenceModel, served: list[Json], meant: list[Json]
) -> Cause:
    ours, theirs = served[0]["values"], meant[0]["values"]
    if model.kind == "classify":
        activation = {ACTIVATION_KEYS[0]: facts["activation"]}
        return Cause(
            "activation_fn",
            f"vLLM scores a pair {ours[0]:.3g} where sentence-transformers, whose activation is "
            f"{facts['activation'].rpartition('.')[2]}, gives {theirs[0]:.3g}. Thresholds that "
            "were tuned there do not hold.",
            "Apply the library's activation to vLLM's raw scores.",
            [Change.in_config(activation), Change.in_config({**activation, "problem_type": None})],
        )
    respelling = _in_old_spelling(model, facts)
    further = " and ".join(dict.fromkeys(module.kind for module in further_modules(model)))
    if len(ours) != len(theirs):
        seen = f"vLLM returns {len(ours)} values where sentence-transformers returns {len(theirs)}"
    else:
        cosine = math.fsum(map(operator.mul, *direction([ours, theirs]))) / len(ours)
        seen = f"vLLM's vector has a cosine of {cosine:.2f} with sentence-transformers'"
    if not (model.real_weights or (further and len(ours) != len(theirs))):
        seen = f"For a miniature, {seen}"
    for got, wanted in zip(served, meant, strict=True):
        if got["prompt"] != wanted["prompt"]:
            why = f"it reads {got['text']!r} as {got['prompt']}, and the library as {wanted['prompt']}"
            advice = "Prepare each text as the library does, such as in lower case."
            return Cause(TOKENIZING, f"{seen}: {why}. {WORSE}", advice, respelling)
    if further:
        advice = (
            f"Use a release that takes the {further} step, which --try-releases looks for, or take "
            "that step on vLLM's vectors yourself."
        )
        why = f"it does not take the {further} step of modules.json as the library does"
        return Cause("modules.json", f"{seen}: {why}. {WORSE}", advice, respelling)
    why = "it does not pool as the Pooling module's config.json says"
    why += ", which is written as sentence-transformers 5.4 and later do" * bool(respelling)
    return Cause("pooling_mode", f"{seen}: {why}. {WORSE}", "Use another release.", respelling)


def of_length(model: Model, facts: SentenceModel, ours: float, theirs: float) -> Cause:
    is_harmless = facts["similarity"] == "cosine" and abs(theirs - 1) > 0.01
    return Cause(
        "Normalize",
        f"vLLM's vector has the length {ours:.3g} where sentence-transformers' has {theirs:.3g}. "
        "Cosines are the same, and dot products and distances are not.",
        "Compare the vectors by their cosine.",
        _in_old_spelling(model, facts),
        is_error=not is_harmless,
    )


def main_prompt(facts: SentenceModel) -> str:
    prompts = facts["prompts"]
    return prompts.get(facts["default_prompt"] or "query") or next(iter(prompts.values()))


def of_prompt(facts: SentenceModel, your_text: str) -> Cause:
    prompt, is_default = main_prompt(facts), facts["default_prompt"] in facts["prompts"]
    listed = ", ".join(f"{name} {text!r}" for name, text in list(facts["prompts"].items())[:3])
    puts = (
        f"{prompt!r} ahead of every text" if is_default else f"a prompt ahead of a text ({listed})"
    )
    message = f"sentence-transformers puts {puts}, and vLLM leaves that to the caller."
    if facts["pools_prompt"]:
        changes = [Change(request={"input": prompt + your_text})]
        advice = "Put the prompt ahead of each text."
        return Cause("prompts", f"{message} {WORSE}", advice, changes, is_error=False)
    message += (
        " The library also leaves the prompt out of the pooling, which no request can ask for."
    )
    return Cause("include_prompt", message, "Serve it with sentence-transformers.", [], is_default)


def of_size(wanted: int, served: int) -> Cause:
    asking = {"dimensions": wanted}
    overrides = {"hf_overrides": {"is_matryoshka": True}}
    return Cause(
        "truncate_dim",
        f"sentence-transformers keeps the first {wanted} values of a vector, and vLLM returns all "
        f"{served} unless the request asks for fewer.",
        f"Keep the first {wanted} values.",
        [Change(request=asking), Change(options=overrides, request=asking)],
        is_error=False,
    )


def of_longer_texts(trial: Trial, length: int, limit: int) -> Fault[None]:
    script = with_model(trial, with_tokenizer=True)
    configuring = script.call(trial.configuring_call(), show=True)
    return Fault(
        "pooling.wrong-result",
        (trial.model.source, "max_seq_length"),
        f"sentence-transformers cuts a text off at {limit} tokens, and vLLM reads up to {length}. "
        "Longer texts get other vectors, from positions that the model was not tuned on.",
        "warning",
        name="max_seq_length",
        error=TOO_LONG,
        script=script.add(assertion(f"{configuring} <= {limit}", TOO_LONG)),
        advice=f"Send truncate_prompt_tokens {limit} in each request.",
        changes=[
            Change(options={"max_model_len": limit}, request={"truncate_prompt_tokens": limit})
        ],
    )


def _in_old_spelling(model: Model, facts: SentenceModel) -> list[Change]:
    """Return the change that writes the files as every release reads them, if they are not so."""
    modules, files = modules_of(model), dict[str, object]()
    listed = [
        {"idx": n, "name": str(n), "path": m.path, "type": f"sentence_transformers.models.{m.kind}"}
        for n, m in enumerate(modules)
    ]
    if [entry["type"] for entry in listed] != [module.type for module in modules]:
        files["modules.json"] = listed
    for name in (f"{module.path}/config.json" for module in modules if module.kind == "Pooling"):
        pooling = model.optional_json(name)
        if key := OLD_MODE_KEYS.get(str(pooling.pop("pooling_mode", None))):
            width = pooling.pop("embedding_dimension", None)
            modes = {old: old == key for old in OLD_MODE_KEYS.values()}
            files[name] = {"word_embedding_dimension": width, **modes, **pooling}
    settings = model.optional_json(TOKENIZING)
    needed = {"max_seq_length": facts["max_length"], "do_lower_case": False}
    if needed.keys() - settings.keys():
        files[TOKENIZING] = needed | settings
    summary = f"Write {', '.join(files)} as sentence-transformers did before 5.4."
    return [Change(summary, files=files)] if files.keys() - model.edited_files else []
