"""One JUnit test case for each cell, in one suite for each release."""

from xml.etree import ElementTree

from vllm_compat.core.results import CellResult, Results
from . import content, terminal
from .content import printable

OPENING = '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="vllm-compat"'
# By the exit status of a cell that did not pass.
TAGS = {0: "skipped", 1: "failure", 3: "error"}
COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(results: Results) -> str:
    texts = {entry.id: terminal.entry_text(entry) for entry in content.entries(results)}
    root = ElementTree.Element("testsuites", name="vllm-compat")
    suites = {
        r: ElementTree.SubElement(root, "testsuite", name=f"vLLM {r}") for r in results.releases
    }
    for cell in results.cells:
        blocks = [texts[name] for name in (*cell.findings, cell.id) if name in texts]
        blocks += [f"not covered: {printable(line)}" for line in content.gap_lines(cell)]
        _add_case(suites[cell.vllm], cell, "\n\n".join(blocks))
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


def _add_case(suite: ElementTree.Element, cell: CellResult, text: str) -> None:
    # `printable` also leaves out the characters that XML cannot hold.
    names = {"classname": f"vllm-compat.{printable(cell.check)}", "name": printable(cell.id)}
    case = ElementTree.SubElement(suite, "testcase", names, time=f"{cell.seconds:.2f}")
    if remark := content.partial_remark([cell]):
        properties = ElementTree.SubElement(case, "properties")
        ElementTree.SubElement(properties, "property", name="status", value=f"pass ({remark})")
    if cell.status != "pass":
        kind = "expected failure" if cell.as_expected else cell.status
        tag = TAGS[cell.exit_status]
        result = ElementTree.SubElement(case, tag, type=kind, message=printable(cell.reason))
        result.text = text or None
    elif text:
        ElementTree.SubElement(case, "system-out").text = text
