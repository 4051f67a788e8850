"""When two defaults of a flag are the same. It imports little, since `lookup` must start at once."""

import json


def meaning_of(default: object) -> str:
    """Return a text that is equal for defaults that mean the same, as off, empty and unset do."""
    value = default or None
    return json.dumps(float(value) if isinstance(value, int | float) else value, sort_keys=True)
