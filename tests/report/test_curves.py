import numpy as np
import pytest

from monai_nanguard.incidents.records import Point, Run
from monai_nanguard.report.curves import draw_curves, thin
from tests.report.browser import Page, count
from tests.report.records import incident

STOP_MARK = (200, 30, 60)


def picture(points, incidents=()):
    uri = draw_curves(Run("1", tuple(incidents), tuple(points), None))
    return Page(f'<img src="{uri}">').pictures[0]


def test_thinning_a_million_points_keeps_every_spike():
    values = np.ones(1_000_000)
    values[[123_456, 654_321]] = 1e9, -5
    steps, kept = thin(np.arange(len(values)), values)
    assert len(kept) == 2000 and (kept.max(), kept.min()) == (1e9, -5)
    assert abs(steps[kept.argmax()] - 123_456) < 1000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("losses", [[1.0], [0.0] * 3, [1, 1, 1e308], [-1, -1, 0, 1e30], [5e-324, 1], [1, None, 2]])
def test_extreme_curves_are_drawn_with_their_incident(losses):
    points = [Point(step, loss, None, None) for step, loss in enumerate(losses, 1)]
    assert count(picture(points, [incident(len(losses), action="stopped")]), STOP_MARK) > 0


def test_only_recorded_curves_get_a_plot():
    assert len(picture([Point(1, 1.0, 1.0, 2.0)])) > 2 * len(picture([Point(1, 1.0, None, None)]))
    assert draw_curves(Run("1", (), (Point(1, None, None, None),), None)) is None
