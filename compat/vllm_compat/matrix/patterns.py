"""`arch:*` and its like stand for several models, which differ from release to release."""

import dataclasses
from fnmatch import fnmatchcase

from vllm_compat.inputs import architectures
from vllm_compat.inputs.models import ARCH_PREFIX, Model
from vllm_compat.runtime.environments.environment import Request


def is_pattern(source: str) -> bool:
    return source.startswith(ARCH_PREFIX) and architectures.is_pattern(source)


def covers(pattern: str, source: str) -> bool:
    return is_pattern(pattern) and fnmatchcase(source, pattern)


def expand(models: list[Model], request: Request) -> list[Model]:
    """Replace each pattern by the release's own architectures that it matches."""
    if not any(is_pattern(model.source) for model in models):
        return models
    names = architectures.of_release(request.vllm, request.python)
    sources = [ARCH_PREFIX + name for name in names]
    return [
        member
        for model in models
        for member in (_members(model, sources) if is_pattern(model.source) else [model])
    ]


def _members(pattern: Model, sources: list[str]) -> list[Model]:
    is_named = not pattern.name.startswith(pattern.source)
    suffix = f" ({pattern.name})" if is_named else pattern.name.removeprefix(pattern.source)
    return [
        dataclasses.replace(pattern, source=source, name=source + suffix)
        for source in sources
        if covers(pattern.source, source)
    ]
