"""The warning about an estimate near chance."""

import pytest

from zsl_train.model_selection.prompt_baseline import warn_if_near_chance


@pytest.mark.parametrize(
    ("zsl", "chance_zsl", "h", "expects_warning"),
    [(12, 10, 15, True), (56, 33, 30, False), (100, 100, 30, True), (100, 100, 70, False)],
)
def test_warning_depends_on_the_distance_to_chance(caplog, zsl, chance_zsl, h, expects_warning):
    warn_if_near_chance({"zsl": zsl, "chance_zsl": chance_zsl, "h": h, "chance_h": 25})
    assert ("near chance" in caplog.text) == expects_warning
