"""What a report without an error complains of, and the findings that would show so."""

import re
from typing import NamedTuple


class Symptom(NamedTuple):
    words: str
    codes: str  # A pattern for the codes of findings.


NOT = r"(?:n't|\bnot|\bnever|\bno|\bwithout|\bfails? to|\bunable to|cannot)"
NEAR = r"[^.\n]{0,40}?"
FAILS = (
    rf"(?:{NOT}\b|\bempty|\bnull|\bnone\b|in(?:to|side)? (?:the )?(?:message )?.?content|\bwrong|\bleak"
    r"|\bmissing|\bbroken|\bas (?:plain |raw )?text|为空|失败|不|没|无法)"
)
PROMPT = (
    r"tokens\.differ|template\.(?:lost|garbled|doubled-bos|unknown-marker|differs-from-training)"
)
SYMPTOMS = {
    "never-stops": Symptom(
        rf"{NOT} (?:\w+ )?(?:stop|end|terminat|finish)|\bendless|\b(?:keeps?|goes) (?:on |generat|going|talking)"
        rf"|(?:until|up to|always (?:hits|reaches)) (?:\w+ ){{0,2}}.?max.(?:tokens|len)"
        r"|停不下|不(?:会|能)?停|无法停|一直(?:输出|生成)",
        r"template\.(?:no-stop|unknown-marker|differs-from-training)|request\.ignored",
    ),
    "garbage": Symptom(
        r"garbage|gibberish|garbled|nonsens|meaningless|incoherent|(?:<pad>|<unk>|!){4}|<pad>|\bnan\b"
        r"|(?:empty|blank) (?:out|re|ans|str|text|gen)"
        r"|(?:outputs?|respons\w+|repl\w+|answers?) (?:is|are) (?:\w+ )?(?:empty|blank)"
        r"|乱码|胡言|感叹号|(?:输出|返回|回复)\S{0,4}为空",
        rf"load\.wrong-result|{PROMPT}",
    ),
    "tool-calls": Symptom(
        rf"(?:tool|function)[ _-]?call{NEAR}{FAILS}|{NOT}{NEAR}(?:tool|function)[ _-]?call|工具调用{NEAR}{FAILS}",
        r"tools\.|template\.lost",
    ),
    "reasoning": Symptom(
        rf"(?:reasoning|</?think>|思考){NEAR}{FAILS}|(?:{NOT}|\bin ){NEAR}reasoning.(?:content|parser)",
        r"reasoning\.",
    ),
    "ignored": Symptom(
        rf"\bignor(?:ed|es|ing)\b|no (?:effect|longer)"
        rf"|{NOT} (?:\w+ )?(?:work|take effect|appl|honou?r|respect|enforc|follow|constrain)"
        r"|unconstrained|ineffective|same as the base|[不未没]有?(?:生效|起作用|效果)|无效|失效",
        r"request\.ignored|serve\.variable|sampling\.defaults",
    ),
    "cut-short": Symptom(
        r"truncat|cut (?:off|short)|incomplete|too short|only (?:\w+ )?(?:a few|16) (?:words|tokens)|截断|不完整",
        r"sampling\.defaults|request\.ignored",
    ),
    "differs": Symptom(
        rf"\bdiffer|inconsisten|discrepan|mismatch|{NOT} match|\bworse\b|degrad"
        r"|(?:wrong|incorrect|same) (?:\w+ )?(?:scor|result|out|emb|ans)"
        r"|always (?:\w+ )?1\.0|不一致|差距|差异|变差",
        rf"(?:load|pooling)\.wrong-result|sampling\.defaults|{PROMPT}",
    ),
    "memory": Symptom(r"out[ -]of[ -]memory|\boom\b|[显内]存(?:不足|不够|溢出)|爆显存", r"gpu\.memory"),
    "crash": Symptom(
        rf"\bcrash|\bhangs?\b|\berror\b|\bfails\b|{NOT} (?:start|load)|报错|卡住|起不来|崩溃",
        r"\w+\.(?:crash|refused)|serve\.flag|signature\.",
    ),
}  # fmt: skip
# What is pasted has many of these words, and complains of nothing.
PASTED = re.compile(r"(?s)```.{0,100000}?```|(?m:^[^\n]{0,200}\b(?:DEBUG|INFO|WARNING)\b[^\n]*)")
MAX_PROSE = 20_000


def prose_of(text: str) -> str:
    """Return the reporter's own words, without code blocks and log lines."""
    return PASTED.sub("", text[: 10 * MAX_PROSE])[:MAX_PROSE]


def find_symptoms(prose: str) -> list[str]:
    return [name for name, one in SYMPTOMS.items() if re.search(one.words, prose, re.I | re.A)]


def shows_as(code: str, symptoms: list[str]) -> bool:
    """Return whether a finding with this code would bring about one of the symptoms."""
    return any(re.match(SYMPTOMS[name].codes, code) for name in symptoms)
