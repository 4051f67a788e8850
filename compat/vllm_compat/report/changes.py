"""What changed between two runs."""

from dataclasses import dataclass, field

from vllm_compat.core.results import CellResult, Finding, Results


@dataclass
class Changes:
    """Each entry is a cell's id and a sentence."""

    broken: list[tuple[str, str]] = field(default_factory=list)
    fixed: list[tuple[str, str]] = field(default_factory=list)
    untested: list[tuple[str, str]] = field(default_factory=list)
    # Whether one of `untested` passed before, and the matrix does not expect its loss.
    loses_a_pass: bool = False


def compare(old: Results, new: Results) -> Changes:
    changes = Changes()
    before, after = ({cell.id: cell for cell in results.cells} for results in (old, new))
    for cell in new.cells:
        earlier = before.get(cell.id)
        if cell.status == "fail" and not cell.as_expected:
            if earlier is None or earlier.status != "fail":
                was = f"Was {earlier.status}." if earlier else "Not run before."
                changes.broken.append((cell.id, f"{was} {cell.reason}"))
            elif error := _new_error(_errors(earlier, old), _errors(cell, new)):
                text = f"Failed already, and has a new error. {error.message}"
                changes.broken.append((cell.id, text))
        elif cell.status == "pass" and earlier and earlier.status == "fail":
            changes.fixed.append((cell.id, f"Was: {earlier.reason}"))
    for earlier in old.cells:
        later = after.get(earlier.id)
        if earlier.has_verdict and not (later and later.has_verdict):
            now = f"now {later.status}. {later.reason}" if later else "now absent."
            changes.untested.append((earlier.id, f"Was {earlier.status}, {now}"))
            changes.loses_a_pass |= earlier.status == "pass" and not (later and later.as_expected)
    return changes


def _errors(cell: CellResult, results: Results) -> list[Finding]:
    return [f for f in map(results.findings.__getitem__, cell.findings) if f.severity == "error"]


def _new_error(old: list[Finding], new: list[Finding]) -> Finding | None:
    return next((f for f in new if not any(_is_same(f, earlier) for earlier in old)), None)


def _is_same(one: Finding, other: Finding) -> bool:
    """Whether two findings have one code, name and file, and do not raise different exceptions.

    Ids and sentences change between versions of vllm-compat, and lines with any edit above them.
    """
    starts = (finding.error.partition(":")[0] for finding in (one, other) if finding.error)
    exceptions = {start for start in starts if start.isidentifier()}
    is_alike = (one.code, one.name, one.file) == (other.code, other.name, other.file)
    return is_alike and len(exceptions) < 2
