import math
import pickle

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping, ModelCheckpoint

from monai_nanguard import NanGuardError, finite_score

NAN = float("nan")


def scoring_engine():
    return Engine(lambda engine, score: score)


def output(engine):
    return engine.state.output


@pytest.mark.parametrize(("score", "best"), [(output, "model_nan.pt"), (finite_score(output), "model_0.7000.pt")])
def test_a_nan_does_not_stay_the_best_checkpoint(tmp_path, score, best):
    engine = scoring_engine()
    saver = ModelCheckpoint(tmp_path, score_function=score)
    engine.add_event_handler(Events.ITERATION_COMPLETED, saver, {"model": torch.nn.Linear(1, 1)})
    engine.run([NAN, 0.5, 0.7, math.inf, 0.6])
    assert [path.name for path in tmp_path.iterdir()] == [best]


@pytest.mark.parametrize(("score", "steps"), [(output, 6), (finite_score(output), 3)])
def test_a_nan_does_not_defeat_early_stopping(score, steps):
    engine = scoring_engine()
    engine.add_event_handler(Events.ITERATION_COMPLETED, EarlyStopping(2, score, engine))
    assert engine.run([0.5, NAN, NAN, NAN, NAN, NAN]).iteration == steps


@pytest.mark.parametrize("bad", [NAN, math.inf, -math.inf, torch.tensor([NAN]), np.float32("inf")])
def test_the_worst_score_follows_the_mode(bad, caplog):
    assert finite_score(lambda _: bad)(None) == -math.inf
    assert finite_score(lambda _: bad, mode="min")(None) == math.inf
    assert "counts as the worst" in caplog.text


@pytest.mark.parametrize(("score", "number"), [(3, 3), (1e39, 1e39), (torch.tensor(0.5), 0.5), (np.float32(2), 2.0)])
def test_a_finite_score_is_passed_on_as_a_python_number(score, number):
    result = finite_score(lambda _: score)(None)
    assert (result, type(result)) == (number, type(number))


def test_it_can_be_pickled():
    assert pickle.loads(pickle.dumps(finite_score(abs)))(-2) == 2


def test_misuse_is_explained():
    with pytest.raises(NanGuardError, match="function of the engine, got 'dice'"):
        finite_score("dice")
    with pytest.raises(NanGuardError, match="'max' or 'min', got 'best'"):
        finite_score(output, "best")
    with pytest.raises(NanGuardError, match=r"one number, got shape \(2,\)"):
        finite_score(lambda _: torch.ones(2))(None)
