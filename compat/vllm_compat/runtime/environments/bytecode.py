"""Python compiles a module when it is first imported. Environments pass the result on."""

import contextlib
import os
from pathlib import Path


def share(giver: Path, taker: Path) -> None:
    """Link the bytecode of every source file that is one and the same in both environments."""
    for parent, _, names in os.walk(giver / "lib"):
        theirs = Path(parent)
        if theirs.name != "__pycache__":
            continue
        ours = taker / theirs.relative_to(giver)
        for name in names:
            source = f"{name.partition('.')[0]}.py"
            with contextlib.suppress(OSError):
                if ours.with_name(source).samefile(theirs.with_name(source)):
                    ours.mkdir(exist_ok=True)
                    os.link(theirs / name, ours / name)
