import pytest
from stage_doubles import CELL, fault

from vllm_compat.checks.model import fixes
from vllm_compat.core.errors import HarnessError, NoUsableGpu, Unsupported


@pytest.mark.parametrize("stop", [HarnessError, NoUsableGpu, Unsupported])
def test_what_stops_the_search_for_a_fix_never_replaces_the_failure(stop, monkeypatch):
    def stock_pins(request, context):
        raise stop("No.")

    monkeypatch.setattr(fixes, "engine_request", lambda context, request: request)
    monkeypatch.setattr(fixes.Runner, "answers_for", lambda *_: {"engine-run": [fault()]})
    monkeypatch.setattr(fixes.other_releases, "stock_pins", stock_pins)
    assert fixes.find_fix(CELL, None) == (None, "No.")
