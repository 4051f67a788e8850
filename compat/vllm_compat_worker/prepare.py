"""A reproduction imports this first, to set its process up as the worker's was."""

import os

from .machine import card_here
from .programs import put_on_path
from .protocol import SETTINGS
from .releases.abandoned import supply_empty_modules
from .scripting import use_private_caches

os.environ.update(SETTINGS)
use_private_caches()
supply_empty_modules()
put_on_path()

if card_here():
    # A process that has started CUDA cannot be forked.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
else:
    from .standins.install import install

    install()
