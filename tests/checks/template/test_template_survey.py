import re

from vllm_compat.checks.template.survey import line_that_prints

TEMPLATE = "{# {{ 'owl' }} #}{{ 'wren' }}\n{% set a = '{{' %}\n{{ 'owl' }}"


def render(template):
    """Print each string that is in braces, and drop comments and statements."""
    return re.sub(r"\{\{ '(\w+)' \}\}", r"\1", re.sub(r"\{#.*?#\}|\{%.*?%\}", "", template))


def test_the_line_is_the_one_whose_tag_prints_the_text():
    lines = [line_that_prints(text, TEMPLATE, render) for text in ("wren", "owl", "hawk")]
    assert lines == [1, 3, None]
