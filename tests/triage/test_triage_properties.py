"""Reformatting a report does not change what is read from it, and no text crashes the reader."""

import json
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_compat.core.errors import UsageError
from vllm_compat.triage import reply, scope
from vllm_compat.triage.answer import Account, Answer
from vllm_compat.triage.intake import decode
from vllm_compat.triage.reading.misfits import misfit_of
from vllm_compat.triage.reading.report import Report
from vllm_compat.triage.sentences import Text

REPORTS = [p.read_text(encoding="utf-8") for p in sorted(Path(__file__).parent.glob("reports/*"))]
NAMES = {
    "vllm": ["vllm", "vLLM", "VLLM"],
    "transformers": ["transformers", "Transformers", "transformer"],
    "torch": ["torch", "PyTorch"],
    "ms-swift": ["ms-swift", "ms_swift", "swift"],
    "llamafactory": ["llamafactory", "LLaMA-Factory"],
    "lm-eval": ["lm_eval", "lm-eval"],
}
LISTINGS = [
    ("{}=={}", "\n"),
    ("{:30} {}", "\n"),
    ("[pip3] {}=={}", "\n"),
    ("[conda] {:25} {}    pypi_0    pypi", "\n"),
    ("{} Version      : {}", "\n"),
    ("- `{}` version: {}", "\n"),
    ("| {} | {} |", "\n"),
    ("{}={}", ", "),
    ("{} {}", " and "),
    ("{}: v{}", " / "),
    ("{}＝{}", "，"),
    ("{}版本：{}", "；"),
]
PREFIXES = [
    "",
    "(worker pid=311) ERROR 05-14 09:12:03 | ",
    "\x1b[1;36m(EngineCore_DP0 pid=97)\x1b[0;0m ERROR 10-03 11:00:59 [core.py:708] ",
    "ERROR 08-01 10:11:12 async_llm_engine.py:56] ",
    "[rank0]: ",
    "2024-05-14 09:12:03 | ERROR | stderr | ",
    "2025-01-02T03:04:05.678901234Z ",
    "(VllmWorker rank=0 pid=52) ",
    "2025-01-02T03:04:05.678901234Z stderr F ",
    "> ",
]
UNKNOWN_PREFIXES = ["api-1  | ", "May 14 09:12:03 host python[77]: "]
ROOTS = [
    "/home/li/venv/lib/python3.11/site-packages/",
    "/usr/lib/python3/dist-packages/",
    "/w/src/",
]
FILES = ["vllm/engine/llm_engine.py", "vllm/config.py", "swift/llm/infer.py", "trl/trainer/a.py"]
CODE = ["x = self.step()", "raise ValueError(", "raise NotImplementedError", "assert a, 'b: c'", ""]
ERRORS = [
    "AttributeError: 'NoneType' object has no attribute 'dimensions'",
    'TypeError: can only concatenate str (not "NoneType") to str',
    "jinja2.exceptions.TemplateError: Roles must alternate",
    "KeyError: 'score.weight'",
    "AssertionError",
]
WRAPPER = [
    "",
    "The above exception was the direct cause of the following exception:",
    "",
    "Traceback (most recent call last):",
    "RuntimeError: The engine died",
]
FULL_WIDTH = str.maketrans(":,()=", "：，（）＝")

versions = st.builds(
    "{}.{}.{}{}".format,
    st.integers(0, 5),
    st.integers(0, 57),
    st.integers(0, 9),
    st.sampled_from(["", "", ".post1", "rc2", ".dev0", "+cu124", ".dev31+g1a2b3c4.d20250101"]),
)
frames = st.tuples(
    st.sampled_from(FILES),
    st.integers(1, 3000),
    st.sampled_from(["step", "__init__", "<module>", "<listcomp>"]),
    st.sampled_from(CODE),
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(list(NAMES)), versions, min_size=1), st.data())
def test_versions_survive_any_way_of_listing_them(packages, data):
    form, separator = data.draw(st.sampled_from(LISTINGS))
    entries = [form.format(data.draw(st.sampled_from(NAMES[n])), v) for n, v in packages.items()]
    opening, ending = data.draw(st.sampled_from([("", ""), ("I have ", "."), ("环境：", "。")]))
    report = Report(opening + separator.join(entries) + ending)
    assert report.versions == {name: [version] for name, version in packages.items()}


def traceback_lines(stack, error, root, underline=False):
    lines = ["Traceback (most recent call last):"]
    for file, line, function, code in stack:
        lines.append(f'  File "{root}{file}", line {line}, in {function}')
        lines += [f"    {code}", *["    ^^^^^^"] * underline] if code else []
    return [*lines, error]


@settings(max_examples=200)
@given(st.lists(frames, min_size=1, max_size=5), st.sampled_from(ERRORS), st.data())
def test_a_traceback_survives_reformatting(stack, error, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    lines = traceback_lines(stack, error, pick(*ROOTS), pick(False, True)) + pick([], WRAPPER)
    layout = pick("lines", "crlf", "spaced", "flat", "json")
    # Once the lines are gone, an unknown prefix or a quotation mark cannot be told from code.
    prefix = (
        pick(*PREFIXES[:-1]) if layout in ("flat", "json") else pick(*PREFIXES, *UNKNOWN_PREFIXES)
    )
    lines = [prefix + line for line in lines]
    text = {
        "lines": "\n".join(lines),
        "crlf": "\r\n".join(lines),
        "spaced": "\n\n".join(lines),
        "flat": " ".join(" ".join(lines).split()),
        "json": json.dumps({"log": "\n".join(lines) + "\n"}),
    }[layout]
    text = pick(text, text.translate(FULL_WIDTH), text.replace("<", "&lt;").replace(">", "&gt;"))
    (failure,) = Report(
        pick("{}", "It fails:\n```\n{}\n```\nThanks", "报错如下：{}").format(text)
    ).failures
    assert [(f.file, f.line, f.function, f.code) for f in failure.frames] == stack
    assert str(failure.error) == error


@settings(max_examples=200)
@given(st.lists(frames, min_size=1, max_size=5), st.sampled_from([" ", "\n"]), st.data())
def test_a_traceback_that_is_cut_off_keeps_its_whole_frames(stack, separator, data):
    text = separator.join(traceback_lines(stack, "", ROOTS[0]))
    kept = text[: data.draw(st.integers(0, len(text)))]
    found = [(f.file, f.line) for failure in Report(kept).failures for f in failure.frames]
    whole = kept.count(", in ")
    assert found[:whole] == [(file, line) for file, line, *_ in stack[:whole]]
    assert all(failure.error is None for failure in Report(kept).failures)


LOGGERS = [
    "vllm-{0}  | {1}".format,
    "[pod/vllm-{0}/server] {1}".format,
    "\x1b[36m(RayWorkerWrapper pid={0}, ip=10.0.0.1)\x1b[0m {1} [repeated 3x across cluster]".format,
    "(Worker_TP{0} pid=7{0}) ERROR 10-03 11:00:59 [executor.py:7] {1}".format,
    lambda who, line: json.dumps({"log": f"[rank{who}]: {line}\n", "stream": "stderr"}),
]


@given(st.lists(frames, min_size=1, max_size=4), st.sampled_from(LOGGERS), st.randoms())
def test_the_tracebacks_of_several_processes_are_told_apart(stack, logger, random):
    stacks = {ERRORS[0]: stack, ERRORS[3]: [(FILES[0], 9, "other", "go()"), *stack[1:]]}
    logs = [
        [logger(who, line) for line in traceback_lines(one, error, ROOTS[0])]
        for who, (error, one) in enumerate(stacks.items())
    ]
    turns = [log for log in logs for _ in log]
    random.shuffle(turns)
    failures = Report("\n".join(log.pop(0) for log in turns)).failures
    found = {
        str(f.error): [(x.file, x.line, x.function, x.code) for x in f.frames] for f in failures
    }
    assert found == stacks


@given(
    st.sampled_from(REPORTS),
    st.sampled_from(PREFIXES),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_whole_reports_survive_reformatting(text, prefix, newline, is_wide):
    changed = newline.join(prefix + line for line in text.split("\n"))
    found, expected = Report(changed.translate(FULL_WIDTH) if is_wide else changed), Report(text)
    # Behind a logger's prefix, any line may be a message.
    assert vars(found) | {"quoted": None} == vars(expected) | {"quoted": None}


pieces = st.sampled_from([line for text in REPORTS for line in text.splitlines(keepends=True)])
scraps = st.one_of(pieces, pieces.map(lambda line: line[: len(line) // 2]), st.text(max_size=12))


def decoded(data):
    """Bytes give text, or a clear error."""
    try:
        return decode(data)
    except UsageError:
        return ""


@settings(max_examples=200)
@given(st.one_of(st.lists(scraps).map("".join), st.binary().map(decoded)))
def test_no_text_crashes_the_reader(text):
    report = Report(text)
    for failure in report.failures:
        assert failure.frames or failure.error
        (
            scope.machine_trouble(failure),
            scope.is_unrelated(failure, report),
            misfit_of(failure.error),
        )
        assert "/home/user" not in reply.render(
            Answer("needs-info", Text(), failure=failure), Account()
        )
