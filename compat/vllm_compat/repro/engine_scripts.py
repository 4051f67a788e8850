"""Reproductions that start an engine."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

from ..crash import Crash
from ..engine.options import SAMPLING
from ..engine.trial import POOLING_TASKS, Trial
from ..environments.overlay import Overlay
from ..subjects.models import Model
from .script import Script, ending_in, literal, worker_function

MISMATCH = "AssertionError: vLLM and transformers disagree"
ASSERTION = repr(MISMATCH.partition(": ")[2])
WRONG_ANSWER = "AssertionError: the answer is not what the request asks for"
MISSING_TENSOR = "AssertionError: vLLM starts without a tensor that the model needs"
NO_EMBEDDING = "AssertionError: vLLM accepts a token that has no embedding"
SWITCH = "transformers = switch_libraries(*overlay)\n"
NEW_FOLDER = "scratch = tempfile.TemporaryDirectory()\nfolder = Path(scratch.name)\n"
COPY_MODEL = 'shutil.copytree(Path(__file__).with_name("model"), folder, dirs_exist_ok=True)\n'
POOLER_CODE = {"last": "states[-1]", "cls": "states[0]", "mean": "states.mean(0)"}
POOLING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
# The worker's functions that scripts call, and the module that has each.
HELPERS = {
    "save_byte_tokenizer": "plain",
    "save_random_weights": "plain",
    "save_random_adapter": "plain",
    "switch_libraries": "plain",
    "load_reference": "plain",
    "merge_adapter": "plain",
    "adopt_tensor_names": "plain",
    "forward": "plain",
    "output_for": "texts",
    "encode": "releases/engine_api",
    "score_pairs": "pooling",
    "encode_with": "pooling",
    "with_adapter": "adapters",
}


def for_crash(trial: Trial, crash: Crash) -> Script:
    if not trial.options:  # Importing it was enough.
        return Script.in_environment(
            trial.worker.environment, "vllm.LLM, vllm.EngineArgs, vllm.ModelRegistry\n"
        )
    code = _start(trial) + ("" if crash is trial.start_crash else _request(trial))
    if trial.answers and trial.pairs:
        code += f"score_pairs(llm, {literal(trial.pairs)})\n"
    return _script(trial, ending_in(crash, code), crash, own_tokenizer=bool(trial.pairs))


def for_log_probabilities(trial: Trial, allowed: float) -> Script:
    code = f"""\
{_start(trial)}{_request(trial)}{_reference(trial)}\
for prompt, result in zip(prompts, results):
    answer = result.outputs[0]
    steps = forward(model, prompt + list(answer.token_ids), "logits").log_softmax(-1)[len(prompt) - 1 :]
    for expected, got in zip(steps, answer.logprobs):
        gap = max(abs(expected[token].item() - entry.logprob) for token, entry in got.items())
        print("log-probabilities differ by", gap)
        assert gap <= {allowed}, {ASSERTION}
"""
    return _script(trial, code)


def for_pooled_values(trial: Trial, modes: list[str], allowed: float, pairs: Any = ()) -> Script:
    code = f"{_start(trial)}{_request(trial)}"
    code += 'answers = [{"prompt": p, "values": values} for p, values in zip(prompts, results)]\n'
    if pairs:
        code += f"answers += score_pairs(llm, {literal(pairs)})\n"
    return _script(trial, code + check_answers(trial, modes, allowed), own_tokenizer=bool(pairs))


def check_answers(trial: Trial, modes: list[str], allowed: float) -> str:
    """Code that holds the script's `answers` against transformers."""
    if modes:
        right = f"""\
    states = output_for(model, tokenizer, answer, True)
    got, *right = (x / x.square().mean().sqrt() for x in (got, {", ".join(POOLER_CODE[m] for m in modes)}))
"""
    else:
        right = """\
    logits = output_for(model, tokenizer, answer, False)
    right = [logits, logits.sigmoid()] + ([logits.softmax(-1)] if logits.shape[-1] > 1 else [])
"""
    return f"""\
{_reference(trial)}\
tokenizer = transformers.AutoTokenizer.from_pretrained(folder{_trust(trial)})
for answer in answers:
    got = torch.tensor(answer["values"])
{right}\
    print("vLLM:", got, "transformers:", right[0])
    gaps = [(got.flatten() - x.flatten()).abs().max() for x in right if x.numel() == got.numel()]
    assert any(gap <= {allowed} for gap in gaps), {ASSERTION}
"""


def for_pooling_request(
    trial: Trial,
    task: str | None,
    params: dict[str, Any] | None,
    crash: Crash | None,
    check: str,
    modes: list[str],
) -> Script:
    """`check` sets `right` from `got`, `usual` and `raw`. A clear refusal passes."""
    kind = crash and crash.type.rpartition(".")[2]
    code = f"""\
{_start(trial)}\
prompt = {literal(trial.prompts[0])}
usual = torch.tensor(encode(llm, [prompt], {POOLING_TASKS[trial.subject.model.kind]})[0])
try:
    got = torch.tensor(encode_with(llm, prompt, {task!r}, {params!r}))
except Exception as error:
    if type(error).__name__ == {kind!r}:
        raise
    print("Refused clearly:", error)
else:
    print("usual:", usual.flatten()[:8], "now:", got.flatten()[:8])
"""
    if "raw" in check:
        states = (
            'states = forward(model.base_model, prompt, "last_hidden_state")\n' if modes else ""
        )
        raw = ", ".join(POOLER_CODE[mode] for mode in modes) or 'forward(model, prompt, "logits")'
        check = f"{_reference(trial)}{states}raw = [{raw}]\n{check}"
    if check:
        code += textwrap.indent(
            f"{check}assert right, {WRONG_ANSWER.partition(': ')[2]!r}\n", "    "
        )
    return _script(trial, ending_in(crash, code), crash)


def for_missing_tensor(trial: Trial) -> Script:
    code = f"""\
{_start(trial)}{_reference(trial)}\
print("missing:", report["missing_keys"])
assert not report["missing_keys"], {MISSING_TENSOR.partition(": ")[2]!r}
"""
    return _script(trial, code)


def for_stray_token(trial: Trial, crash: Crash | None) -> Script:
    assert trial.stray is not None
    code = f"""\
{_start(trial)}\
number = llm.get_tokenizer().convert_tokens_to_ids({trial.stray.text!r})
{_request(trial, "[[number]]")}\
assert number < {trial.stray.rows}, {NO_EMBEDDING.partition(": ")[2]!r}
"""
    return _script(trial, ending_in(crash, code), crash, own_tokenizer=True)


def for_generation_request(trial: Trial, crash: Crash) -> Script:
    code = f"""\
{_start(trial)}\
try:
    llm.llm_engine.add_request("0", {{"prompt_token_ids": {trial.prompts[0]}}}, vllm.SamplingParams(max_tokens=2))
except Exception as error:
    if type(error).__name__ == {crash.type.rpartition(".")[2]!r}:
        raise
    print("Refused clearly:", error)
while llm.llm_engine.has_unfinished_requests():
    llm.llm_engine.step()
"""
    return _script(trial, ending_in(crash, code), crash)


def as_arguments(options: dict[str, Any]) -> str:
    def argument(name: str, value: Any) -> str:
        is_pooler = name.endswith("pooler_config") and isinstance(value, dict)
        if is_pooler and all(key.isidentifier() for key in value):
            return f"{name}=vllm.config.PoolerConfig({as_arguments(value)})"
        return f"{name}=vllm.config.PoolerConfig(**{value!r})" if is_pooler else f"{name}={value!r}"

    # Option names were checked against the release, so they are identifiers.
    return ", ".join(argument(*option) for option in options.items())


def _start(trial: Trial) -> str:
    code = f"llm = vllm.LLM(str(folder), {as_arguments(trial.options)})\n"
    return code + ("with_adapter(llm, str(adapter))\n" if trial.subject.adapter else "")


def _request(trial: Trial, prompts: str | None = None) -> str:
    kind = trial.subject.model.kind
    call = (
        f"encode(llm, prompts, {POOLING_TASKS[kind]})"
        if kind in POOLING_TASKS
        else f'llm.generate([{{"prompt_token_ids": p}} for p in prompts], vllm.SamplingParams(**{SAMPLING}))'
    )
    return f"prompts = {prompts or literal(trial.prompts)}\nresults = {call}\n"


def _reference(trial: Trial) -> str:
    subject = trial.subject
    folder = 'Path(__file__).with_name("reference")' if subject.model.reference else "folder"
    options = _untied(trial) + (", adapter=adapter" if subject.model.own_adapter else "")
    options += f", torch_dtype=torch.float32{_trust(trial)}"
    call = f"model, report = load_reference({folder}, {subject.model_class!r}{options})\n"
    return (SWITCH if subject.overlay else "") + call


def overlay_line(overlay: Overlay | None) -> str:
    if overlay is None:
        return ""
    return (
        "# The libraries that give the right answers, which this release does not have.\n"
        f"overlay = {str(overlay.folder)!r}, {literal(list(overlay.pins))}\n"
    )


def _untied(trial: Trial) -> str:
    return ", untied=True" if trial.subject.is_untied else ""


def _trust(trial: Trial) -> str:
    is_remote = trial.subject.trust and str(trial.subject.model_class).startswith("Auto")
    return ", trust_remote_code=True" if is_remote else ""


def _script(
    trial: Trial, code: str, crash: Crash | None = None, own_tokenizer: bool = False
) -> Script:
    setup, copies = model_setup(trial, own_tokenizer or bool(crash and crash.involves_tokenizer))
    script = Script.in_environment(
        trial.worker.environment, *helpers_for(setup + code), setup, code
    )
    script.copies = copies
    return script


def model_setup(trial: Trial, own_tokenizer: bool) -> tuple[str, dict[str, Path]]:
    """Code that lays the model out in `folder`, and the files that it needs beside the script."""
    subject, model = trial.subject, trial.subject.model
    needs_own_files = own_tokenizer or (subject.trust and model.has("*.py"))
    copies = {}
    setup = NEW_FOLDER
    if model.reference:  # An export's files exist only in our cache.
        folders = {"model": model.folder, "adapter": model.adapter, "reference": model.reference}
        copies = {
            f"{name}/{path.relative_to(folder)}": path
            for name, folder in folders.items()
            for path in (folder.rglob("*") if folder else ())
            if folder and path.is_file()
        }
        setup += COPY_MODEL
    elif model.real_weights:
        setup += _link_real_files(trial)
    elif needs_own_files and not subject.has_generated_tokenizer:
        copies = {f"model/{name}": path for name, path in model.small_files.items()}
        setup += COPY_MODEL
    else:
        setup += "save_byte_tokenizer(folder)\n" + _write_pooling_files(trial)
        if own_tokenizer:  # With its chat template.
            text = (subject.folder / "tokenizer_config.json").read_text(encoding="utf-8")
            setup += f'(folder / "tokenizer_config.json").write_text({text!r}, "utf-8")\n'
    setup += f'(folder / "config.json").write_text(json.dumps({literal(subject.config)}))\n'
    return setup + _add_weights(trial), copies


def _add_weights(trial: Trial) -> str:
    subject, model = trial.subject, trial.subject.model
    place, code = f"folder, {subject.model_class!r}", ""
    if not (model.real_weights or subject.no_reference):
        code += f"save_random_weights({place}{_untied(trial)}{_trust(trial)})\n"
    if subject.tensor_changes:
        code += f"adopt_tensor_names(folder, **{literal(subject.tensor_changes)})\n"
    if subject.adapter_design:
        code += (
            f"save_random_adapter({place}, **{literal(subject.adapter_design)}{_trust(trial)})\n"
        )
    if subject.overlay and code:
        code = f"{SWITCH}{code}{SWITCH}"
    if subject.adapter_design:
        code += 'adapter = folder / "adapter"\n'
    elif model.own_adapter and subject.adapter:
        code += f"adapter = Path({_real_folder(model.own_adapter, subject.adapter)})\n"
    elif subject.adapter:
        code += 'adapter = Path(__file__).with_name("adapter")\n'
    return overlay_line(subject.overlay) + code


def helpers_for(code: str) -> list[str]:
    return [worker_function(module, name) for name, module in HELPERS.items() if f"{name}(" in code]


def _real_folder(model: Model, linked: Path) -> str:
    if not model.on_hub:
        return repr(str(model.folder))
    names = sorted({*model.small_files, *(path.name for path in linked.iterdir())})
    return f"huggingface_hub.snapshot_download({model.source!r}, allow_patterns={literal(names)})"


def _link_real_files(trial: Trial) -> str:
    return f"""\
for file in Path({_real_folder(trial.subject.model, trial.subject.folder)}).iterdir():
    if file.is_dir():
        shutil.copytree(file, folder / file.name, ignore=lambda _, names: [n for n in names if not n.endswith(".json")])
    else:
        (shutil.copyfile if file.suffix == ".json" else os.symlink)(file, folder / file.name)
"""


def _write_pooling_files(trial: Trial) -> str:
    files = {
        name: path.read_text(encoding="utf-8")
        for name, path in trial.subject.model.small_files.items()
        if name in POOLING_FILES or name.endswith("/config.json")
    }
    if not files:
        return ""
    return f"""\
for name, text in {literal({name: " ".join(text.split()) for name, text in files.items()})}.items():
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text, "utf-8")
"""
