"""Turn the recipes in vLLM's source package into commands, and into a matrix of rehearsals.

python tests/engine/recipes.py FOLDER
"""

import json
import math
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import published
import yaml

from vllm_compat.runtime.cards import KNOWN
from vllm_compat.runtime.index.selection import select
from vllm_compat.runtime.index.source_packages import source_files

GENERATIONS = {"h100": "hopper", "h200": "hopper", "b200": "blackwell", "b300": "blackwell"}
NODE = 8


@dataclass
class Command:
    name: str
    model: str
    card: str
    is_verified: bool
    cards: int
    words: list
    variables: dict

    def script(self, model=None, cards=None):
        words = list(self.words)
        if cards or not any(re.search(r"parallel-size|^-[td]p$", word) for word in words):
            words += ["--tensor-parallel-size", str(cards or self.cards)]
        exports = [f"export {k}={shlex.quote(str(v))}" for k, v in self.variables.items()]
        command = shlex.join(["vllm", "serve", str(model or self.model), *words])
        return "\n".join([*exports, command, ""])


def recipes_of(release):
    texts = source_files(release, r"/recipes/models/.*\.yaml$")
    return {Path(path).stem: yaml.safe_load(text) for path, text in sorted(texts.items())}


def command(name, recipe, variant_name, card, features=()):
    """Return the recipe's command for one node of that card, with these opt-in features."""
    variant, model = recipe["variants"][variant_name], recipe["model"]
    parts = [
        {"args": variant.get("base_args", model.get("base_args")), "env": model.get("base_env")}
    ]
    parts.append(variant)
    for holder in (recipe, variant):
        overrides = holder.get("hardware_overrides") or {}
        parts += [overrides.get(key) or {} for key in ("nvidia", GENERATIONS[card], card)]
    for feature in (recipe["features"][key] for key in features):
        modes = feature.get("modes") or {}
        parts.append(modes.get(feature.get("default_mode")) or next(iter(modes.values()), feature))
    words = [str(w) for p in parts for w in (p.get("args") or p.get("extra_args") or ())]
    variables = {k: v for p in parts for k, v in (p.get("env") or p.get("extra_env") or {}).items()}
    needed = variant["vram_minimum_gb"] * 1e9 / (KNOWN[card][2] * 2**30)
    cards = 2 ** max(math.ceil(math.log2(needed)), 0)
    is_verified = (recipe["meta"].get("hardware") or {}).get(card) == "verified"
    source = variant.get("model_id", model["model_id"])
    return Command(f"{name}-{variant_name}", source, card, is_verified, cards, words, variables)


def with_configs(recipes, configs):
    """Yield a command for each recipe that has a config, on a card that it was verified on if any."""
    for name, recipe in recipes.items():
        found = [
            command(name, recipe, key, card)
            for key, variant in recipe["variants"].items()
            for card in GENERATIONS
            if card in variant.get("supported_hardware", [card])
            if variant["precision"] not in ("nvfp4", "fp4") or GENERATIONS[card] == "blackwell"
        ]
        found = [one for one in found if (configs / one.model.replace("/", "--")).is_dir()]
        found.sort(key=lambda one: (not one.is_verified, one.cards > NODE))
        yield from found[:1]


def every_command(recipes):
    """Yield each recipe's command for each variant and kind of card, and with each of its features."""
    for name, recipe in recipes.items():
        for key, variant in recipe["variants"].items():
            cards = [
                card
                for card in ("h200", "b200")
                if card in variant.get("supported_hardware", [card])
            ]
            yield from (command(name, recipe, key, card) for card in cards)
        first = next(iter(recipe["variants"]))
        yield from (
            command(name, recipe, first, "h200", [one]) for one in recipe.get("features") or ()
        )


def write(folder, release, too_few=False):
    """Write each command as a script, and a matrix. With `too_few`, each gets a quarter of its cards."""
    published.write(folder / "configs")
    lines, commands = [f'checks = "load"\nvllm = "{release}"'], []
    found = with_configs(recipes_of(release), folder / "configs")
    for one in sorted(
        found, key=lambda one: (not one.is_verified, one.card)
    ):  # They share workers.
        model = folder / "configs" / one.model.replace("/", "--")
        card, cards = one.card, None
        if too_few:
            cards = max(one.cards // 4, 1)
            card = card if one.cards >= 4 else "{}.{}:2".format(*KNOWN[card][1])
        (folder / f"{one.name}.sh").write_text(one.script(model, cards))
        lines.append(f'[[group]]\ndeployments = {json.dumps(f"{one.name}.sh")}\ngpus = "{card}"')
        commands.append(one)
    (folder / "matrix.toml").write_text("\n".join(lines) + "\n")
    return commands


if __name__ == "__main__":
    (newest,) = select("vllm", ["latest"])
    for one in write(Path(sys.argv[1]).absolute(), str(newest), "--too-few" in sys.argv):
        print(one.name, one.cards, one.card, "verified" * one.is_verified)
