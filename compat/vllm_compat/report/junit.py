"""One JUnit test case for each cell, in one suite for each release."""

from pathlib import Path
from xml.etree import ElementTree

from vllm_compat.core.results import CellResult, Results
from . import content, terminal
from .content import printable

OPENING = '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="vllm-compat"'
COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(results: Results) -> str:
    texts = {entry.id: terminal.entry_text(entry, Path()) for entry in content.entries(results)}
    root = ElementTree.Element("testsuites", name="vllm-compat")
    suites = {
        r: ElementTree.SubElement(root, "testsuite", name=f"vLLM {r}") for r in results.releases
    }
    for cell in results.cells:
        _add_case(suites[cell.vllm], cell, "\n\n".join(filter(None, map(texts.get, cell.findings))))
    if gaps := results.gaps:
        suite = ElementTree.SubElement(root, "testsuite", name="shards")
        for gap in gaps:
            case = ElementTree.SubElement(suite, "testcase", classname="vllm-compat", name=gap)
            ElementTree.SubElement(case, "error", message=gap)
    for element in (*root, root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for name, tag in COUNTED.items():
            element.set(name, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return OPENING.partition("\n")[0] + "\n" + ElementTree.tostring(root, encoding="unicode") + "\n"


def _add_case(suite: ElementTree.Element, cell: CellResult, findings: str) -> None:
    # `printable` also leaves out the characters that XML cannot hold.
    names = {"classname": f"vllm-compat.{printable(cell.check)}", "name": printable(cell.id)}
    case = ElementTree.SubElement(suite, "testcase", names, time=f"{cell.seconds:.2f}")
    if cell.status != "pass":
        tag = {"fail": "failure", "error": "error"}.get(cell.status, "skipped")
        tag, kind = ("skipped", "expected failure") if cell.as_expected else (tag, cell.status)
        result = ElementTree.SubElement(case, tag, type=kind, message=printable(cell.reason))
        result.text = findings or None
    elif findings:
        ElementTree.SubElement(case, "system-out").text = findings
