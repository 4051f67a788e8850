"""The projects that reports speak of, under the names that people and paths give them."""

import re

# By import name. Any other package in a traceback is looked for under its import name.
CLIENTS = {
    "swift": "ms-swift",
    "llamafactory": "llamafactory",
    "llmtuner": "llmtuner",
    "fastchat": "fschat",
    "trl": "trl",
    "lm_eval": "lm-eval",
    "verl": "verl",
    "openrlhf": "openrlhf",
    "xinference": "xinference",
    "langchain_community": "langchain-community",
    "unsloth_zoo": "unsloth-zoo",
    "lighteval": "lighteval",
    "opencompass": "opencompass",
}
LIBRARIES = ("vllm", "transformers", "torch")
SPELLINGS = {
    "transformer": "transformers",
    "pytorch": "torch",
    "vllmopenai": "vllm",
    "vllmapiserver": "vllm",
    "modelscopeswift": "ms-swift",
    "llamafactorycli": "llamafactory",
    "lmevalharness": "lm-eval",
    "lmevaluationharness": "lm-eval",
}


def squeezed(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


KNOWN = {
    **{squeezed(name): name for name in (*LIBRARIES, *CLIENTS.values())},
    **{squeezed(package): name for package, name in CLIENTS.items()},
    **SPELLINGS,
}


def distribution_of(package: str) -> str:
    return CLIENTS.get(package, package.lower().replace("_", "-"))


def pattern_for(spellings: list[str]) -> str:
    """Return a pattern for these squeezed names with any separators between their letters."""
    ordered = sorted(spellings, key=len, reverse=True)
    names = "|".join("[-_ ]?".join(name) for name in ordered)
    return rf"(?<![A-Za-z0-9_-])(?P<name>{names})(?![A-Za-z_])"
