"""Reproductions that start an engine."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

from ..crash import Crash
from ..engine.options import SAMPLING
from ..engine.trial import POOLING_TASKS, Trial
from .script import Script, ending_in, literal, worker_function

MISMATCH = "AssertionError: vLLM and transformers disagree"
ASSERTION = repr(MISMATCH.partition(": ")[2])
WRONG_ANSWER = "AssertionError: the answer is not what the request asks for"
MISSING_TENSOR = "AssertionError: vLLM starts without a tensor that the model needs"
NEW_FOLDER = "scratch = tempfile.TemporaryDirectory()\nfolder = Path(scratch.name)\n"
COPY_MODEL = 'shutil.copytree(Path(__file__).with_name("model"), folder, dirs_exist_ok=True)\n'
POOLER_CODE = {"last": "states[-1]", "cls": "states[0]", "mean": "states.mean(0)"}
POOLING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
# The worker's functions that scripts call, and the module that has each.
HELPERS = {
    "save_byte_tokenizer": "plain",
    "save_random_weights": "plain",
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
{_start(trial)}\
loader = getattr(transformers, {trial.subject.model_class!r})
_, report = loader.from_pretrained(folder, output_loading_info=True{_trust(trial)})
print("missing:", report["missing_keys"])
assert not report["missing_keys"], {MISSING_TENSOR.partition(": ")[2]!r}
"""
    return _script(trial, code)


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
    if trial.subject.model.adapter:
        code += 'with_adapter(llm, str(Path(__file__).with_name("adapter")))\n'
    return code


def _request(trial: Trial) -> str:
    kind = trial.subject.model.kind
    call = (
        f"encode(llm, prompts, {POOLING_TASKS[kind]})"
        if kind in POOLING_TASKS
        else f'llm.generate([{{"prompt_token_ids": p}} for p in prompts], vllm.SamplingParams(**{SAMPLING}))'
    )
    return f"prompts = {literal(trial.prompts)}\nresults = {call}\n"


def _reference(trial: Trial) -> str:
    options = f'torch_dtype=torch.float32, attn_implementation="eager"{_trust(trial)}'
    loader = f"getattr(transformers, {trial.subject.model_class!r})"
    folder = 'Path(__file__).with_name("reference")' if trial.subject.model.reference else "folder"
    return f"model = {loader}.from_pretrained({folder}, {options})\n"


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
    if not (model.real_weights or subject.no_reference):
        setup += f"save_random_weights(folder, {subject.model_class!r}{_trust(trial)})\n"
    if subject.tensor_changes:
        setup += f"adopt_tensor_names(folder, **{literal(subject.tensor_changes)})\n"
    return setup, copies


def helpers_for(code: str) -> list[str]:
    return [worker_function(module, name) for name, module in HELPERS.items() if f"{name}(" in code]


def _link_real_files(trial: Trial) -> str:
    model = trial.subject.model
    source = repr(str(model.folder))
    if model.on_hub:
        names = [*model.small_files, *(path.name for path in trial.subject.folder.iterdir())]
        source = f"huggingface_hub.snapshot_download({model.source!r}, allow_patterns={literal(sorted(set(names)))})"
    return f"""\
for file in Path({source}).iterdir():
    if file.name != "config.json":
        (folder / file.name).symlink_to(file)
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
