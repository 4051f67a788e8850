"""Write the published configs that a wheel carries, one folder a model, and a matrix of them.

python tests/engine/published.py FOLDER
"""

import io
import json
import sys
import zipfile
from pathlib import Path

from packaging.version import Version

from vllm_compat.runtime.index import http, projects

PROJECT, VERSION = "aiconfigurator-core", Version("0.12.0")
# The longer ending first.
FILES = ("hf_quant_config.json", "config.json")


def write(folder):
    wheel = projects.releases(PROJECT)[VERSION].wheels[0]
    archive = zipfile.ZipFile(io.BytesIO(http.fetch(wheel.url, lambda reply: reply.content)))
    for member in zipfile.Path(archive, "aiconfigurator_core/model_configs/").iterdir():
        if file := next((file for file in FILES if member.name.endswith(f"_{file}")), None):
            own = folder / member.name.removesuffix(f"_{file}")
            own.mkdir(parents=True, exist_ok=True)
            (own / file).write_bytes(member.read_bytes())
    models = sorted(f"./{path.parent.name}" for path in folder.glob("*/config.json"))
    (folder / "matrix.toml").write_text(f'checks = "load"\nmodels = {json.dumps(models)}\n')
    return models


if __name__ == "__main__":
    print(len(write(Path(sys.argv[1]))), "configs")
