"""Let libraries find the programs that were installed with them, such as FlashInfer's `ninja`."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def put_on_path() -> None:
    """Lead the PATH with this interpreter's programs, and then those of environments beneath it."""
    known = os.environ.get("PATH", os.defpath).split(os.pathsep)
    sites = [Path(entry) for entry in sys.path if os.path.isabs(entry)]
    installed = [Path(sys.executable).parent]
    installed += [
        site.parents[2] / "bin" for site in sites if site.match("lib*/python*/site-packages")
    ]
    # A folder such as /usr/bin stays where the user has it, behind a compiler of their choice.
    leading = [
        str(folder)
        for folder in installed
        if str(folder) not in known or (folder.parent / "pyvenv.cfg").exists()
    ]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys([*leading, *known]))
