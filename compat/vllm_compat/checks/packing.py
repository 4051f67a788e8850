"""Carry files within a script, as comments at its end, so that it runs by itself."""

from vllm_compat.core.results import PACKED_FILE
from vllm_compat.core.secrets import without_tokens

UNPACKING = rf"""
# The files at the end of this script are written to a temporary folder, and imported from there.
PACKED = Path((_packed := tempfile.TemporaryDirectory()).name)
for _file in Path(__file__).read_bytes().replace(b"\r", b"").split({PACKED_FILE.encode()!r})[1:]:
    _name, *_lines = (line.decode("unicode_escape") for line in _file.rstrip(b"\n").split(b"\n#|"))
    (PACKED / _name).parent.mkdir(parents=True, exist_ok=True)
    (PACKED / _name).write_bytes("\n".join(_lines).encode("latin-1"))
sys.path.insert(0, str(PACKED))
"""


def packed(files: dict[str, bytes]) -> str:
    """Return the comments. All but printable ASCII is escaped, so no text can end its comment."""
    parts = []
    for name, content in files.items():
        lines = [name, *without_tokens(content.decode("latin-1")).split("\n")]
        parts.append("\n#|".join(line.encode("unicode_escape").decode() for line in lines))
    return "".join(PACKED_FILE + part for part in parts) + "\n" * bool(parts)
