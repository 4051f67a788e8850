"""Read text as a checkpoint's author did: with its own tokenizer files, or their transformers."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from .. import protocol
from ..protocol import Json, Reading, SavedTokenizer, implements

TOKENIZER_FILE = "tokenizer.json"
# The piece for text that a vocabulary lacks. Libraries write it back in different ways.
UNKNOWN = "<unk>"


@implements(protocol.describe_saved_tokenizer)
def describe_saved_tokenizer(folder: Path) -> SavedTokenizer:
    settings = _settings(folder, "tokenizer_config.json")
    entries = settings.get("added_tokens_decoder") or {}
    listed = {**_settings(folder, "added_tokens.json")}
    listed.update({entry["content"]: int(number) for number, entry in entries.items()})
    is_special = {entry["content"]: bool(entry.get("special")) for entry in entries.values()}
    is_special = {**dict.fromkeys(listed, False), **is_special}
    # Mistral publishes its own format beside the others.
    names = [path.name for end in ("tekken.json", "*.model.v*") for path in folder.glob(end)]
    disputes_ends = False
    if (folder / TOKENIZER_FILE).exists():
        saved, names = _tokenizer_file(folder), [TOKENIZER_FILE, *names]
        added = saved.get_added_tokens_decoder().values()
        is_special = {token.content: token.special for token in added}
        listed = {text: n for text, n in listed.items() if saved.token_to_id(text) != n}
        mask = saved.encode("a").special_tokens_mask or [0]
        ends = {"add_bos_token": mask[0], "add_eos_token": mask[-1]}
        disputes_ends = any(settings.get(key) not in (None, has) for key, has in ends.items())
    else:
        # Llama 3's tokenizer.model is a text file. SentencePiece's begin with their first piece.
        names += [path.name for path in folder.glob("*.model") if path.read_bytes()[:1] == b"\n"]
    return {
        "files": names,
        "special": [text for text, special in is_special.items() if special],
        "ordinary": [text for text, special in is_special.items() if not special],
        "listed_only": listed,
        "disputes_ends": disputes_ends,
    }


@implements(protocol.read_with_file)
def read_with_file(folder: Path, name: str, texts: list[str]) -> list[Reading]:
    """Read each text with one file, through the library whose format it is."""
    return list(map(_reader_of(folder, name), texts))


@implements(protocol.read_with_transformers)
def read_with_transformers(
    folder: Path, trust: bool, is_fast: bool, texts: list[str]
) -> list[Reading]:
    tokenizer = _from_pretrained(folder, trust, is_fast)
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special = {*tokenizer.all_special_ids, *(n for n, token in added.items() if token.special)}
    decode = functools.partial(
        tokenizer.decode, clean_up_tokenization_spaces=False, spaces_between_special_tokens=False
    )
    return [
        {
            "ids": (ids := tokenizer.encode(text, add_special_tokens=False)),
            "whole": tokenizer.encode(text),
            "pieces": list(map(str, tokenizer.convert_ids_to_tokens(ids))),
            "text": None if special.intersection(ids) else decode(ids),
        }
        for text in texts
    ]


@implements(protocol.rebuild_tokenizer_file)
def rebuild_tokenizer_file(folder: Path, trust: bool) -> str:
    """Return a tokenizer.json that does by itself all that this transformers makes of the folder.

    What only training has use for is left out.
    """
    built = json.loads(_from_pretrained(folder, trust, True).backend_tokenizer.to_str())
    if "dropout" in built["model"]:
        built["model"]["dropout"] = None
    return json.dumps(built, ensure_ascii=False)


def _settings(folder: Path, name: str) -> Json:
    return dict(json.loads((folder / name).read_bytes())) if (folder / name).exists() else {}


@functools.lru_cache(maxsize=2)
def _from_pretrained(folder: Path, trust: bool, is_fast: bool) -> Any:
    os.environ["USE_TORCH"] = "0"  # It would take seconds to import.
    import transformers

    load = transformers.AutoTokenizer.from_pretrained
    return load(str(folder), trust_remote_code=trust, use_fast=is_fast)


@functools.cache
def _tokenizer_file(folder: Path) -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    # A trainer saves these along, and transformers sets them anew for every call.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):  # It splits words at random, for training only.
        tokenizer.model.dropout = None
    return tokenizer


@functools.cache
def _reader_of(folder: Path, name: str) -> Callable[[str], Reading]:
    if name == TOKENIZER_FILE:
        return functools.partial(_read_with_tokenizers, _tokenizer_file(folder))
    if name.endswith(".json"):
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        model = Tekkenizer.from_file(str(folder / name))
        encode = functools.partial(model.encode, bos=False, eos=False)
    else:
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_file=str(folder / name))
        encode = model.encode

    def read(text: str) -> Reading:
        ids = encode(text)
        pieces = [model.id_to_piece(number) for number in ids]
        back = None if UNKNOWN in pieces else model.decode(ids)
        return {"ids": ids, "whole": None, "pieces": pieces, "text": back}

    return read


def _read_with_tokenizers(tokenizer: Any, text: str) -> Reading:
    bare = tokenizer.encode(text, add_special_tokens=False)
    kept, every = (tokenizer.decode(bare.ids, skip_special_tokens=skip) for skip in (True, False))
    pieces = [tokenizer.id_to_token(number) for number in bare.ids]
    unknown = getattr(tokenizer.model, "unk_token", UNKNOWN)
    return {
        "ids": bare.ids,
        "whole": tokenizer.encode(text).ids,
        "pieces": pieces,
        "text": kept if kept == every and unknown not in pieces else None,
    }
