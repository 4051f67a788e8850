"""How a fix says that a model is served."""

import shlex

from vllm_compat.checks.flags import as_arguments, as_flags
from vllm_compat.inputs.models import Model

# What a fix calls the folder that its script writes.
REPAIRED = "repaired"


def usage(model: Model) -> tuple[str, str]:
    """How to serve the model from Python, and from the command line."""
    source, options = REPAIRED if model.repair else model.source, model.options
    python = f"vllm.LLM({', '.join(filter(None, [repr(source), as_arguments(options)]))})"
    if adapter := model.own_adapter:
        path = f"{REPAIRED}-adapter" if adapter.repair else adapter.source
        request = f"vllm.lora.request.LoRARequest('adapter', 1, {path!r})"
        python += f".generate(prompts, lora_request={request})" if model.kind == "generate" else ""
        options = {**options, "lora_modules": f"adapter={path}"}
    return python, f"vllm serve {shlex.quote(source)} {as_flags(options)}".strip()
