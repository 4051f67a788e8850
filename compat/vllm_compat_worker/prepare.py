"""A reproduction imports this first, to set its process up as the worker's was."""

import os

from .protocol import SETTINGS
from .releases.abandoned import supply_empty_modules

os.environ.update(SETTINGS)
supply_empty_modules()

import torch  # noqa: E402

if not torch.cuda.is_available():
    from .standins.install import install

    install()
