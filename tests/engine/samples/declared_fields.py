"""Print the fields of the release's own classes of requests and replies, as pydantic has them."""

import importlib
import json
import re
from pathlib import Path

import vllm_compat_worker.prepare  # noqa: F401

root = Path(importlib.import_module("vllm").__file__).parent
REQUEST = (
    "(Chat)?CompletionRequest|ResponsesRequest|RerankRequest|Score\\w*Request|DetokenizeRequest"
    "|(Embedding|Pooling|Classification|Tokenize)(Completion|Chat)?Request"
)
REPLY = r"\w*(Response(Data|\w*Choice)?|Message|UsageInfo|ErrorInfo|Result)"
found = {"request": set(), "reply": set()}
for path in root.glob("entrypoints/**/*.py"):
    name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
    if "protocol" in name and not re.search("anthropic|cohere", name):  # Other makers' APIs.
        module = importlib.import_module(name.removesuffix(".__init__"))
        for title, member in vars(module).items():
            for kind, pattern in (("request", REQUEST), ("reply", REPLY)):
                if re.fullmatch(pattern, title) and member.__module__ == module.__name__:
                    found[kind].update(getattr(member, "model_fields", ()))
print(json.dumps({kind: sorted(names) for kind, names in found.items()}))
