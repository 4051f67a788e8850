"""Models, options and templates, from launch commands, YAML, Python and prose."""

import itertools
import re
from collections.abc import Iterable

MAX_FOUND = 8
MAX_LOOKED_AT = 2000
FLAGS = re.IGNORECASE | re.ASCII
ARCHITECTURE = re.compile(
    r"(?<![\w.])(?!Auto|Peft|Transformers)[A-Z]\w{1,40}?(?:For(?:CausalLM|ConditionalGeneration"
    r"|(?:Sequence|Token)Classification|(?:Process)?RewardModel|MaskedLM)|LMHeadModel)\b",
    re.ASCII,
)
DECLARED = re.compile(r"""architectures['"]?[\s:=]{0,20}\[\s{0,20}['"]([A-Z]\w{2,60})""", re.ASCII)
# Refusals go on to list everything that would have been accepted.
LISTING = re.compile(r"""(?:['"]\w{3,60}['"], {0,2}){3,}['"]\w{0,60}""", re.ASCII)
VALUE = r"""['"]?(?P<value>[\w~./\\:@+-]{1,300})"""
MODEL = re.compile(
    r"(?:(?<![\w-])(?:--)?(?:model(?:[_-](?:name[_-]or[_-]path|path|id|name|dir|tag))?|pretrain(?:ed)?"
    r"""|ckpt_dir|模型)['"]? {0,3}[=:] {0,3}|--(?:model(?:[_-]name[_-]or[_-]path|[_-]path)?|pretrain) {1,3}"""
    rf"|vllm serve {{1,3}}(?!-)|(?:LLM|from_pretrained)\((?=['\"])|huggingface\.co/){VALUE}",
    FLAGS,
)
# A size in billions of parameters marks a word in prose as a model's name.
SIZED_NAME = re.compile(
    r"(?<![\w./-])(?:[A-Za-z][\w-]{0,40}/)?[A-Za-z][\w.-]{1,40}?[-_]\d{1,3}(?:\.\d)?[BbMm]\b"
    r"(?:[.-]?\w){0,40}",
    re.ASCII,
)
MODEL_TYPE = re.compile(r"""model[_ ]type['"]?[ :=]{1,4}[`'"]?([a-z][\w-]{1,40})""", FLAGS)
# In lower case only, since a description of the processor has a `Revision` too.
REVISION = re.compile(
    r"""(?:(?<!\S)--|(?<![\w-])(?=\w{8,18}['"]?(?:=|: ['"])))((?:tokenizer[_-])?revision)"""
    r"""['"]?[ =:]{1,3}['"]?(\w(?:[\w.+/-]{0,98}\w)?)""",
    re.ASCII,
)
# What a miniature on one device does not have.
NOT_REBUILT = {
    "several GPUs": r"(?:(?:tensor|pipeline|data)[_-]parallel[_-]size|-tp)[ =:]{1,3}(?:[2-9]|1\d)",
    "quantization": r"quantization[ =:]{1,3}(?!none|null)\w|\b(?:awq|gptq|fp8|gguf|bitsandbytes)\b",
    "LoRA adapters": r"--enable[_-]lora|enable_lora ?[=:] ?true|lora[_-]modules|LoRARequest",
    "speculative decoding": r"speculative[_-](?:model|config)[ =:]{1,3}(?!none|null)\S",
}
SCORES = re.compile(
    r"reward|(?<![a-z])rm(?![a-z ])|\bscor(?:e|er|ing)\b|rerank|打分|奖励|评分", FLAGS
)
# Training saves a tokenizer too, as an export does.
EXPORTED = re.compile(
    r"\bexport(?:ed|_dir)?\b(?! [A-Z_]+=)|\bmerg(?:e|ed|ing)\b|\btrained\b|fine-?tun|导出|合并|微调",
    FLAGS,
)


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(itertools.islice(values, MAX_LOOKED_AT)))[:MAX_FOUND]


def setting(text: str, name: str) -> list[str]:
    """Return the values of `--name x`, `name: x` and `name=x`."""
    key = name.replace("_", "[_-]")
    pattern = rf"""(?:--{key}[ =]{{1,3}}|(?<![\w-]){key}['"]? {{0,3}}[=:] {{0,3}}){VALUE}"""
    return _distinct(found["value"].rstrip(".:") for found in re.finditer(pattern, text, FLAGS))


def find_architectures(text: str) -> list[str]:
    declared = (found[1] for found in DECLARED.finditer(text))
    named = (found[0] for found in ARCHITECTURE.finditer(LISTING.sub("", text)))
    return _distinct(itertools.chain(_distinct(declared), named))


def find_models(text: str) -> list[str]:
    """Return hub ids, paths and bare names, those that a command names first."""
    given = _distinct(found["value"].rstrip(".:") for found in MODEL.finditer(text))
    named = (found[0] for found in SIZED_NAME.finditer(text))
    return _distinct(name for name in itertools.chain(given, named) if len(name) > 2)


def find_model_types(text: str) -> list[str]:
    return _distinct(found[1].lower() for found in MODEL_TYPE.finditer(text))


def find_revisions(text: str) -> dict[str, str]:
    """Return the engine options that choose a commit of a model on the hub."""
    found = reversed(REVISION.findall(text))
    return {name.replace("-", "_"): value for name, value in found if value != "None"}


def find_labels(text: str) -> int | None:
    counts = (int(v) for v in setting(text, "num_labels") if re.fullmatch(r"[1-9]\d{0,2}", v))
    return next(counts, None)


def find_template(text: str) -> str | None:
    """Return the name by which a training tool knows a template."""
    named = re.findall(r"模板 ?[:=是为] ?(\w{1,40})", text, re.ASCII)
    values = (*setting(text, "template"), *named[:MAX_FOUND])
    return next((value for value in values if re.fullmatch(r"[a-z][a-z0-9_]{1,40}", value)), None)


def find_adapter_settings(text: str) -> dict[str, object]:
    """Return the keys of an adapter's config that the report gives, or that its tensors' names show."""
    ranks = re.findall(
        r"""(?:\blora[_ ]r(?:ank)?|[\s(,"']r)['"]?[ =:]{1,4}(\d{1,3})\b""", text, FLAGS
    )
    found: dict[str, object] = {"r": int(ranks[0])} if ranks and int(ranks[0]) else {}
    for key in ("target_modules", "modules_to_save"):
        if listed := re.search(rf"""{key}['"]?[ =:]{{1,4}}\[([\w\s,'"]{{1,400}})\]""", text, FLAGS):
            found[key] = re.findall(r"\w+", listed[1])
    if whole := re.findall(r"\bbase_model\.[\w.]{0,80}\b(lm_head|embed_tokens)\.weight", text):
        found["modules_to_save"] = _distinct(whole)
    switches = (
        key for key in ("use_dora", "use_rslora") if "true" in str(setting(text, key)).lower()
    )
    return found | dict.fromkeys(switches, True)


def find_not_rebuilt(text: str) -> list[str]:
    return [what for what, pattern in NOT_REBUILT.items() if re.search(pattern, text, FLAGS)]
