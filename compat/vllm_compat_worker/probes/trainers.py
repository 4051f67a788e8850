"""Ask a trainer's own code for the ids that it trains on."""

from __future__ import annotations

import copy
import importlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import protocol
from ..protocol import Json, Tokens, Trained, implements
from ..releases.server_api import call_by_names
from .libraries import keep_apart

# From messages and tools, the ids, and how many of them come before the last answer's own.
Encode = Callable[[list[Json], Any], "tuple[Tokens, int | None]"]


@implements(protocol.encode_as_trained)
def encode_as_trained(
    folder: Path, trust: bool, training: Json, requests: list[Json], answers: list[str]
) -> list[Trained | None]:
    """Each request with each of the answers. None where the trainer takes no such conversation."""
    keep_apart()
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust)
    openers = {"llamafactory": _llamafactory, "ms-swift": _swift, "trl": _trl}
    encode = openers[training["trainer"]](folder, tokenizer, training)
    results: list[Trained | None] = []
    for request in requests:
        for answer in answers:
            messages = [*request["messages"], {"role": "assistant", "content": answer}]
            try:
                ids, prompt = encode(copy.deepcopy(messages), request.get("tools"))
            except Exception:
                if not results:  # Every trainer takes one question and its answer.
                    raise
                results.append(None)
            else:
                results.append(_describe(tokenizer, ids, prompt, answer.split()[-1]))
    return results


@implements(protocol.find_llamafactory_template)
def find_llamafactory_template(folder: Path, trust: bool) -> str | None:
    """The template that left its mark on the tokenizer: its Jinja, or new tokens at the very end."""
    keep_apart()
    import transformers
    from llamafactory.data.template import TEMPLATES

    tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust)
    newest = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer) - 8, len(tokenizer))))
    found: dict[str, str] = {}
    for name, template in TEMPLATES.items():
        stops = template.stop_words
        is_marked = bool(stops) and sorted(stops) == sorted(newest[-len(stops) :])
        is_marked = is_marked and not any(stop in str(tokenizer.chat_template) for stop in stops)
        try:
            jinja = template._get_jinja_template(tokenizer)
        except (AttributeError, ValueError):  # Not every version and template has one.
            continue
        if is_marked or jinja == tokenizer.chat_template:
            found.setdefault(jinja, name)
    return next(iter(found.values())) if len(found) == 1 else None


def _describe(tokenizer: Any, ids: Tokens, prompt: int | None, last_word: str) -> Trained:
    def text(some: Tokens) -> str:
        return str(tokenizer.decode(some, clean_up_tokenization_spaces=False))

    end = len(ids)
    while end and last_word in text(ids[: end - 1]):
        end -= 1
    added = tokenizer.get_added_vocab().values()
    return {
        "ids": ids,
        "text": text(ids),
        "prompt": None if prompt is None else text(ids[:prompt]),
        "ending": text(ids).rpartition(last_word)[2],
        "ending_ids": ids[end:],
        "ending_token": next((n for n in ids[end:] if n in added and text([n]).strip()), None),
    }


def _llamafactory(folder: Path, tokenizer: Any, training: Json) -> Encode:
    from llamafactory.data import template as table
    from llamafactory.hparams import DataArguments

    name, fields = training["template"], DataArguments.__dataclass_fields__
    settings = {key: value for key, value in training["settings"].items() if key in fields}
    kept = copy.copy(table.TEMPLATES.get(name))  # Its settings are written into the table.
    template = call_by_names(
        table.get_template_and_fix_tokenizer,
        tokenizer=tokenizer,
        data_args=DataArguments(template=name, **settings),
        name=name,
    )
    table.TEMPLATES.update({name: kept} if kept else {})

    def encode(messages: list[Json], tools: Any) -> tuple[Tokens, int]:
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        described = json.dumps([tool["function"] for tool in tools]) if tools else None
        pairs = template.encode_multiturn(tokenizer, messages, system, described)
        ids = [token for pair in pairs for part in pair for token in part]
        return ids + [tokenizer.eos_token_id] * template.efficient_eos, len(ids) - len(pairs[-1][1])

    return encode


def _swift(folder: Path, tokenizer: Any, training: Json) -> Encode:
    import swift

    home = importlib.import_module("swift.llm") if swift.__version__[0] == "3" else swift
    settings = {"default_system": training["settings"].get("system"), **training["settings"]}
    model_type = settings.get("model_type")
    if swift.__version__[0] == "3":
        processor = home.get_model_tokenizer(str(folder), load_model=False, model_type=model_type)[
            1
        ]
    else:
        processor = home.get_processor(str(folder), model_type=model_type)
    name = training["template"] or processor.model_meta.template
    template = call_by_names(home.get_template, processor=processor, template_type=name, **settings)
    template.set_mode("train")

    def encode(messages: list[Json], tools: Any) -> tuple[Tokens, int]:
        encoded = template.encode({"messages": messages, "tools": tools})
        labels = list(encoded["labels"])
        while labels[-1] < 0:
            labels.pop()
        return list(encoded["input_ids"]), max(n for n, x in enumerate(labels, 1) if x < 0)

    return encode


def _trl(folder: Path, tokenizer: Any, training: Json) -> Encode:
    import datasets
    import pyarrow
    import transformers
    import trl

    tokenizer.chat_template = training["text"] or tokenizer.chat_template
    # The trainer wants a model, though it only prepares the data here.
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    settings = trl.SFTConfig(tempfile.gettempdir(), use_cpu=True, bf16=False, report_to="none")
    settings.max_length = settings.max_seq_length = 2**22

    def encode(messages: list[Json], tools: Any) -> tuple[Tokens, int | None]:
        table = pyarrow.Table.from_pylist([{"messages": messages, "tools": tools}])
        data = datasets.Dataset(table, fingerprint="unused")  # Not every version can hash a table.
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        ids = list(trainer.train_dataset[0]["input_ids"])
        # All of it is trained, so the answer starts where the template's own prompt ends.
        asking = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
        text = tokenizer.apply_chat_template(messages[:-1], **asking)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        return ids, len(prompt) if ids[: len(prompt)] == prompt else None

    return encode
