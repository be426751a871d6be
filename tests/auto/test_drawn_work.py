"""The survey's kinds of work, drawn at small sizes, in every type and layout. PyTorch in float64 is the reference."""

import sys

import pytest
from support.paths import ROOT

import cinnpy as cn

sys.path.insert(0, str(ROOT / "benchmarks"))
from drawn_work import drawn_case
from survey import prepared


@pytest.mark.parametrize("number", range(120))
def test_a_drawn_case_is_right_and_no_step_is_refused(number, caplog):
    caplog.set_level("DEBUG", "cinnpy.auto")
    # Every fourth has seen enough other shapes to get a kernel with symbolic sizes.
    prepared(number, drawn_case("test", number, scale=1 / 32), earlier=4 * (number % 4 == 0))
    assert not caplog.text


def test_a_wrong_result_would_stop_the_survey(monkeypatch):
    case = next(case for number in range(100) if "cumsum" in (case := drawn_case("test", number, 1 / 32)).ours)
    monkeypatch.setattr(cn, "cumsum", lambda tensor, axis: tensor)
    with pytest.raises(SystemExit, match="is wrong"):
        prepared(0, case)
