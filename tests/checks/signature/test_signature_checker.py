"""What the checker adds to an analysis: ids and gaps."""

from signature_kit import NEW, outcomes

from vllm_compat.checks.signature import checker
from vllm_compat.core.errors import HarnessError


def test_an_id_follows_the_replacement_and_not_the_sentence_about_it(monkeypatch):
    def finding_with(*hint):
        monkeypatch.setattr(checker, "replacement", lambda fault, release: ("moved", *hint))
        (outcome,) = outcomes("from vllm import Gone", [NEW])
        return outcome.findings[0].id

    first = finding_with("Owl", "Use Owl.")
    assert finding_with("Owl", "It is now Owl.") == first != finding_with("Wren", "Use Owl.")


def test_a_variable_that_cannot_be_looked_up_is_a_gap(monkeypatch):
    def unread(name, release):
        raise HarnessError("The index does not answer.")

    source = "import os, vllm\nos.environ['VLLM_OWL'] = '1'"
    assert outcomes(source, [NEW])[0].not_covered == []
    monkeypatch.setattr(checker.variables, "unread", unread)
    (outcome,) = outcomes(source, [NEW])
    assert (outcome.status, [gap["name"] for gap in outcome.not_covered]) == ("pass", ["variables"])
