"""The forecast on traces of real loops, which `benchmarks/forecast_traces.py` recorded."""

import json
from pathlib import Path

import pytest

from nbmem.model.sizes import GIB, MIB
from nbmem.watchdog.forecaster import Forecaster

LINES = Path(__file__).with_name("traces.jsonl").read_text().splitlines()
TRACES = {trace["name"]: trace for trace in map(json.loads, LINES)}
LEAKING = [name for name, trace in TRACES.items() if trace["leaks"]]


def points_of(name):
    return [(ms / 1000, kib << 10) for ms, kib in TRACES[name]["ms_and_kib"]]


def forecasts(points, limit):
    forecaster = Forecaster(0)
    return [
        (at, forecaster.latest) for at, size in points if forecaster.add(at, size, limit - size, ())
    ]


@pytest.mark.parametrize("room", [1.1, 1.5, 3])
@pytest.mark.parametrize("name", sorted(TRACES.keys() - LEAKING))
def test_a_healthy_loop_gets_no_forecast(name, room):
    points = points_of(name)

    assert forecasts(points, int(max(size for _, size in points) * room)) == []


@pytest.mark.parametrize("name", LEAKING)
def test_by_the_half_way_point_a_leaks_end_is_known_within_a_fifth(name):
    points = points_of(name)
    end, limit = max(points, key=lambda point: point[1])

    said = forecasts(points, limit)

    at, latest = [item for item in said if item[0] <= end / 2][-1]
    print(f"{name}: first at {said[0][0]:.0f} s; {latest.seconds_left / (end - at) - 1:+.0%}")
    assert said[0][0] >= 15
    assert latest.seconds_left == pytest.approx(end - at, rel=0.2)
    assert all(forecast for at, forecast in said if at < end)


def test_it_is_taken_back_when_loading_stops():
    points = [(n / 10, min(n, 300) * MIB) for n in range(600)]

    said = forecasts(points, GIB)

    assert said[0][1].rate == pytest.approx(10 * MIB, rel=0.01)
    assert said[-1] == (pytest.approx(35, abs=2), None)


@pytest.mark.exhaustive
def test_a_slow_leak_is_told_once_it_has_risen_for_a_tenth_of_the_time_left():
    points = [(second, second * MIB // 10) for second in range(4000)]

    at, first = forecasts(points, 3000 * MIB)[0]

    assert 30_000 / 11 < at < 30_000 / 9
    assert at + first.seconds_left == pytest.approx(30_000, rel=0.01)


def test_the_later_teeth_of_a_slow_saw_are_not_taken_for_a_leak():
    points = [(n / 10, n % 400 * MIB) for n in range(2000)]

    assert [at for at, forecast in forecasts(points, GIB) if forecast and at > 50] == []
