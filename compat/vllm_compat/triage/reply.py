"""The draft answer, as Markdown. Nothing in it that came from the report is markup."""

import json
import re
import shlex

from vllm_compat.report.content import printable
from vllm_compat.report.markdown import escape
from .answer import Account, Answer, Fix
from .folder import MATRIX_FILE
from .reading.text import redact
from .sentences import Text, sentence

MEANINGS = {
    "reproduced": "we ran it and got the same failure",
    "explained": "the source or a check shows the cause; the reported failure itself was not repeated",
    "not-reproduced": "we looked, and did not get this failure",
    "needs-info": "this is not settled yet",
    "out-of-scope": "this is no question of compatibility",
}
ONLY_FLAGS = re.compile(r"\A(?=--)")
QUOTED_FRAMES = 3
MAX_QUESTIONS, MAX_LEADS = 2, 4
LANGUAGES = {"install": "sh", "python": "python", "serve": "sh"}


def render(answer: Answer, account: Account, is_chinese: bool = False) -> str:
    lists = {
        sentence("heading-leads"): account.leads[:MAX_LEADS],
        sentence("heading-questions"): account.questions[:MAX_QUESTIONS],
    }
    lists = {heading: entries for heading, entries in lists.items() if entries}
    blocks = _in_chinese(answer, lists) if is_chinese else []
    blocks += [f"**{sentence('heading-cause').en}.** {_prose(answer.cause.en)}", *_fix(answer)]
    if answer.advice:
        blocks += [f"### {sentence('heading-untried').en}", _prose(answer.advice.en)]
    for heading, entries in lists.items():
        blocks += [f"### {heading.en}", _numbered([entry.en for entry in entries])]
    blocks += ["### Details", f"**Verdict: {answer.verdict}** ({MEANINGS[answer.verdict]})."]
    facts = {"Layer": answer.layer, "Affected": answer.affected, "Evidence": answer.evidence}
    listing = [f"- **{name}:** {_prose(text)}" for name, text in facts.items() if text]
    blocks.append("\n".join(listing))
    blocks += _failure(answer)
    blocks += map(_prose, answer.remarks)
    blocks += _reproduction(answer)
    notes = [f"- {how.title()}: {_prose(n)}" for how, some in account.notes.items() for n in some]
    if notes:
        blocks += ["### What this rests on", "\n".join(notes)]
    return "\n\n".join(filter(None, blocks)) + "\n\n"


def _in_chinese(answer: Answer, lists: dict[Text, list[Text]]) -> list[str]:
    """Return the cause, the fix and the lists. The whole reply follows in English."""
    blocks = [f"**{sentence('heading-cause').zh}**：{_prose(answer.cause.zh)}"]
    if answer.fix:
        blocks.append(f"**{_heading(answer.fix).zh}**：{_prose(answer.fix.summary.zh)}")
    for heading, entries in lists.items():
        blocks += [f"**{heading.zh}**：", _numbered([entry.zh for entry in entries])]
    return [*blocks, "---"]


def _heading(fix: Fix) -> Text:
    return sentence("heading-verified") if fix.details["verified"] else sentence("heading-untried")


def _numbered(entries: list[str]) -> str:
    return "\n".join(f"{number}. {_prose(text)}" for number, text in enumerate(entries, 1))


def _prose(text: str) -> str:
    """Escape the text, but for plain words between backticks, which stay code."""
    parts = re.split(r"""(`[\w .,;:=!<>%/+*&|(){}\[\]"'-]{1,200}`)""", redact(text))
    is_paired = not any("`" in part for part in parts[::2])
    return "".join(p if index % 2 and is_paired else escape(p) for index, p in enumerate(parts))


def _block(lines: list[str], language: str = "text") -> str:
    text = "\n".join(printable(redact(line)) for line in lines)
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}"


def _failure(answer: Answer) -> list[str]:
    failure, finding = answer.failure, answer.finding
    if failure is None:
        return []
    lines = [str(frame) for frame in failure.frames[-QUOTED_FRAMES:]]
    blocks = ["The report shows:", _block([*lines, str(failure.error or "(cut off)")])]
    if failure.error is None and finding and finding.error:
        blocks += ["The traceback is cut off. Here it ends with:", _block([finding.error])]
    if finding and (request := finding.details.get("request")):
        blocks += ["The smallest request that fails:", _block([json.dumps(request)], "json")]
    return blocks


def _fix(answer: Answer) -> list[str]:
    if not answer.fix:
        return ["No fix was found."] if answer.is_settled else []
    fix = answer.fix.details
    blocks = [f"### {_heading(answer.fix).en}", _prose(answer.fix.summary.en)]
    blocks += [
        _block(ONLY_FLAGS.sub("vllm serve YOUR_MODEL ", fix[key]).split("\n"), kind)
        for key, kind in LANGUAGES.items()
        if fix.get(key)
    ]
    if request := fix.get("request"):
        blocks += ["The request:", _block([json.dumps(request)], "json")]
    if script := fix.get("script"):
        blocks += ["This script applies it:", _block([shlex.join(["uv", "run", script])], "sh")]
    return blocks


def _reproduction(answer: Answer) -> list[str]:
    if not answer.groups:
        return []
    script = answer.finding.repro if answer.finding else None
    commands = [f"uv run {shlex.quote(script)}"] if script else []
    return ["### Reproduction", _block([*commands, f"vllm-compat run {MATRIX_FILE}"], "sh")]
