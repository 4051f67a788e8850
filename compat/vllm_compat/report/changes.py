"""What changed between two runs."""

from dataclasses import dataclass, field

from vllm_compat.core.results import CellResult, Results


@dataclass
class Changes:
    """Each entry is a cell's id and a sentence."""

    broken: list[tuple[str, str]] = field(default_factory=list)
    fixed: list[tuple[str, str]] = field(default_factory=list)
    untested: list[tuple[str, str]] = field(default_factory=list)


def compare(old: Results, new: Results) -> Changes:
    changes = Changes()
    before, after = ({cell.id: cell for cell in results.cells} for results in (old, new))
    for cell in new.cells:
        earlier = before.get(cell.id)
        if cell.status == "fail" and not cell.as_expected:
            if earlier is None or earlier.status != "fail":
                was = f"Was {earlier.status}." if earlier else "Not run before."
                changes.broken.append((cell.id, f"{was} {cell.reason}"))
            elif more := _errors(cell, new).keys() - _errors(earlier, old).keys():
                message = _errors(cell, new)[min(more, key=str)]
                changes.broken.append((cell.id, f"Failed already, and has a new error. {message}"))
        elif cell.status == "pass" and earlier and earlier.status == "fail":
            changes.fixed.append((cell.id, f"Was: {earlier.reason}"))
    for earlier in old.cells:
        later = after.get(earlier.id)
        if earlier.has_verdict and not (later and later.has_verdict):
            now = f"now {later.status}. {later.reason}" if later else "now absent."
            changes.untested.append((earlier.id, f"Was {earlier.status}, {now}"))
    return changes


def _errors(cell: CellResult, results: Results) -> dict[object, str]:
    """By what they are, since an edit above a finding's line gives it a new id."""
    findings = (results.findings[name] for name in cell.findings)
    return {(f.code, f.name, f.file, f.error): f.message for f in findings if f.severity == "error"}
