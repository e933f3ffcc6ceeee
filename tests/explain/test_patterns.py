import logging
import random

import pytest
import torch
from ignite.engine import Engine
from torch import nn

from monai_nanguard import NanGuard
from monai_nanguard.incidents.records import Tally
from monai_nanguard.incidents.summary import count_traits, patterns


def tally_of(**kinds):
    """Each kind of step as (with an empty target, without)."""
    tally = Tally(steps=sum(map(sum, kinds.values())))
    tally.bad_steps, tally.overflows = (sum(kinds.get(kind, ())) for kind in ("bad", "overflow"))
    for kind, (empty, others) in kinds.items():
        for index in range(empty + others):
            count_traits(tally, kind, ["empty_target"] * (index < empty))
    return tally


def test_the_sentence_has_the_exact_binomial_probability():
    assert patterns(tally_of(bad=(20, 0), good=(130, 50))) == [
        "all 20 bad steps had empty targets; 75% of all steps do (p = 0.003)"
    ]
    assert patterns(tally_of(overflow=(9, 1), good=(11, 179))) == [
        "9 of 10 scaler overflows had empty targets; 10% of all steps do (p < 0.001)"
    ]


@pytest.mark.parametrize(
    "kinds",
    [
        {"bad": (5, 0), "good": (145, 50)},
        {"bad": (15, 5), "good": (135, 45)},
        {"bad": (2, 0), "good": (0, 1000)},
        {"bad": (20, 0)},
        {"bad": (20, 0), "good": (100, 0)},
        {"good": (10, 10)},
    ],
)
def test_it_says_nothing_when_the_numbers_show_nothing(kinds):
    assert patterns(tally_of(**kinds)) == []


def test_chance_alone_seldom_makes_a_pattern():
    draw = random.Random(0)

    def steps(count):
        empty = sum(draw.random() < 0.4 for _ in range(count))
        return empty, count - empty

    assert sum(bool(patterns(tally_of(bad=steps(20), good=steps(200)))) for _ in range(300)) <= 6


def test_a_long_run_estimates_the_rate_and_links_overflows_to_blank_inputs(caplog):
    torch.manual_seed(0)
    net = nn.Linear(4, 1)
    optimizer, scaler = torch.optim.SGD(net.parameters(), 0.0), torch.amp.GradScaler("cpu", 16.0, growth_interval=9)

    def step(engine, x):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = (net(x).float() / (x.std() + 1e-7)).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    trainer = Engine(step)
    guard = NanGuard().attach(trainer)
    with caplog.at_level(logging.INFO, "monai_nanguard"):
        trainer.run([torch.arange(8.0).view(2, 4) * (index > 0) for index in range(10)], max_epochs=100)
    assert guard.incident_count == 0
    assert "all 100 scaler overflows had blank inputs; 10% of all steps do (p < 0.001)" in caplog.text
