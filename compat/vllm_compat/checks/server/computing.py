"""Whether a server's numbers are those of the checkpoint's weights, and why not."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from vllm_compat.checks.model.answers import Answer, Gap, Held
from vllm_compat.core.errors import Untested
from vllm_compat.core.files import read_json_object
from vllm_compat.inputs import sentence_models
from vllm_compat.inputs.servers import RunningServer
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import POOLERS, right_forms, values_of
from vllm_compat_worker.protocol import Generation, Json
from .asking import PREFIXES, TEXTS, Measured, differs, measure, numbers
from .checkpoint import Checkpoint

USUAL_THETAS = (1e4, 1e5, 5e5, 1e6, 5e6, 1e7)
MAX_ADAPTERS = 3
# Below this, two answers came from the same arithmetic.
SAME = 1e-5


def adapters(server: RunningServer, checkpoint: Checkpoint | None) -> Iterator[Answer]:
    """Each adapter that the server lists changes the numbers of its base."""
    if not server.adapters:
        if checkpoint and checkpoint.model.own_adapter and not checkpoint.model.real_weights:
            yield Gap(
                "The server lists no adapter; add --real-weights to see whether it is merged."
            )
        return
    listed = sorted(server.adapters, key=lambda entry: entry["id"] != server.name)
    base = measure(server, "generate", listed[0]["parent"])
    noise = base.distance(numbers(server, "generate", listed[0]["parent"]))
    for name in (entry["id"] for entry in listed[:MAX_ADAPTERS]):
        adapted = measure(server, "generate", name)
        if (distance := base.distance(adapted.values)) <= SAME:
            message = f"The adapter {name!r} is not applied: its numbers are those of its base."
            advice = (
                "Check it with `run --adapter`, which says what the release does with its tensors."
            )
            yield dataclasses.replace(differs("adapter", message, adapted.curl, advice), cause=name)
        elif distance <= 2 * noise:
            yield Gap(f"The adapter {name!r} changes no more than the server's own noise does.")
    if listed[MAX_ADAPTERS:]:
        yield Gap(
            f"Only {MAX_ADAPTERS} adapters were tried; choose another with --served-model-name."
        )
    yield Held()


def embedding_size(server: RunningServer, checkpoint: Checkpoint) -> Iterator[Answer]:
    model, size = checkpoint.model, len(numbers(server, "embed")[0])
    config = model.config.get("text_config") or model.config
    meant = next(
        (config[key] for key in ("hidden_size", "d_model", "n_embd") if key in config), None
    )
    for module in sentence_models.further_modules(model):
        path = model.small_files.get(f"{module.path}/config.json")
        meant = read_json_object(path, "module").get("out_features", meant) if path else meant
    meant = model.optional_json(sentence_models.SETTINGS).get("truncate_dim") or meant
    if meant is None:
        raise Untested("The checkpoint's files do not give the size of an embedding.")
    if size != meant:
        message = f"An embedding has {size} values, and the checkpoint's have {meant}."
        advice = "`run --model` says whether this release builds all of the checkpoint's modules."
        yield differs("embedding-size", message, server.curl, advice)
    yield Held()


def arithmetic(server: RunningServer, checkpoint: Checkpoint) -> Iterator[Answer]:
    if not checkpoint.model.real_weights:
        raise Untested("Add --real-weights to hold its numbers against transformers'.")
    served = measure(server, checkpoint.model.kind)
    readings = _generating if served.kind == "generate" else _pooling
    alternatives = readings(served, checkpoint)
    distance, tolerance = served.distance(next(alternatives)[2]), served.tolerance()
    sentence = f"The server is {distance:.2g} from transformers, where {tolerance:.2g} is allowed."
    if distance > tolerance:
        name, cause = "weights", "It has other weights or settings, or quantizes them."
        for title, what, values in alternatives:
            if served.distance(values) <= min(tolerance, distance / 2):
                name, cause = title, f"Its numbers are those of {what}."
                break
        advice = "See which files it serves, and which flags override them."
        yield differs(name, f"{sentence} {cause}", served.curl, advice)
    yield Held(sentence)


def _generating(served: Measured, checkpoint: Checkpoint) -> Iterator[tuple[str, str, list[Any]]]:
    """Yield the right numbers, and then those of each usual mistake, with its name and a phrase."""
    if not all(token.startswith("token_id:") for token in served.values[0]):
        raise Untested("The server does not name tokens by their ids; use --against.")
    prompts = [checkpoint.readings(text, with_ends=True)[0] or [] for text in PREFIXES]
    ids = [[int(token.partition(":")[2]) for token in step] for step in served.values]
    answers: list[Generation] = [{"tokens": [0], "candidates": [one], "values": []} for one in ids]

    def scores(config: Json | None = None, adapter: bool = True) -> list[Any]:
        reference = checkpoint.reference("AutoModelForCausalLM", config, adapter)
        found = checkpoint.call(protocol.log_probabilities(reference, prompts, answers))
        return [dict(zip(a, b[0], strict=True)) for a, b in zip(served.values, found, strict=True)]

    yield "", "", scores()
    if checkpoint.model.own_adapter:
        yield "adapter", "the base alone: the adapter is not applied", scores(adapter=False)
    config = checkpoint.model.config
    rope = config.get("rope_parameters") or config
    for theta in USUAL_THETAS if "rope_theta" in rope else ():
        if theta != rope["rope_theta"]:
            change: Json = {"rope_theta": theta}
            change = change if rope is config else {"rope_parameters": {**rope, **change}}
            what = f"rope_theta {theta:.0f}, where the checkpoint has {rope['rope_theta']:.0f}"
            yield "rope_theta", what, scores(change)


def _pooling(served: Measured, checkpoint: Checkpoint) -> Iterator[tuple[str, str, list[Any]]]:
    """As `_generating`, for vectors and scores."""
    trust, is_embedder = checkpoint.trust, served.kind == "embed"
    inputs: list[Json] = [{"text": t} if is_embedder else {"pair": [TEXTS[0], t]} for t in TEXTS]
    if is_embedder:
        if not sentence_models.is_sentence_model(checkpoint.model):
            raise Untested("The checkpoint does not say how it pools; use --against.")
        call = protocol.encode_sentences(checkpoint.weights(), trust, "float32", TEXTS, "", None)
        yield "", "", values_of(checkpoint.call(call))
    reference = checkpoint.reference("AutoModel")
    outputs = checkpoint.call(
        protocol.model_outputs(reference, checkpoint.folder, inputs, is_embedder)
    )
    forms = right_forms(outputs, list(POOLERS) if is_embedder else [])
    if not is_embedder:  # Releases differ in whether they squash a score.
        yield "", "", min(forms.values(), key=served.distance)
    for name, values in forms.items():
        yield "pooling", f"{name}, which is not the checkpoint's", values
