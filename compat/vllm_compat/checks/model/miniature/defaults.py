"""The config that an `arch:` model stands for."""

from typing import Any

from vllm_compat.core.errors import Unsupported, Untested
from vllm_compat.inputs import relatives
from vllm_compat.inputs.models import Model, merged
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol


def default_config(job: Job, model: Model) -> dict[str, Any]:
    """Return transformers' default, or else the release's own or a relative's, with the overrides."""
    name, given = model.architecture, model.config
    config = job.call(protocol.default_config(name, given))
    if config is None or config.get(protocol.STAND_IN_CONFIG):
        config = _completed(job, model, config)
    if "vision_config" in config and "vision_config" not in given:
        config = job.call(protocol.join_towers(config))
    return config


def _completed(job: Job, model: Model, config: dict[str, Any] | None) -> dict[str, Any]:
    name = model.architecture
    transformers = f"transformers {job.worker.environment.packages['transformers']}"
    is_registered = name in job.call(protocol.describe_release())["architectures"]
    if not (config or is_registered):
        raise Unsupported(f"Neither this release nor its {transformers} has {name}.")
    relative = relatives.of(name)
    if relative.like and is_registered:
        config = job.call(protocol.default_config(relative.like, {})) or config
    if config is None:
        raise Untested(f"{transformers} has no default config for {name}; name a checkpoint.")
    return {**merged(config, relative.config), **model.config, protocol.STAND_IN_CONFIG: True}
