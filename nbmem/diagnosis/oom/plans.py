"""Chooses the least burdensome changes with which a step fits, and words them as remedies."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbmem.diagnosis.oom import batch_edits, rewrites
from nbmem.diagnosis.oom.facts import TensorFacts
from nbmem.diagnosis.oom.levers import Lever, levers_for
from nbmem.diagnosis.oom.setup import Setup
from nbmem.diagnosis.step_memory import StepMemory, smaller_batch
from nbmem.model.findings import Remedy
from nbmem.model.holders import in_words
from nbmem.model.oom import Work
from nbmem.model.sizes import GIB, format_size

_MOST_AT_ONCE = 3
_MARGIN = 1.12  # on the activations, where the batch's size leaves none
_WORTH_LISTING = 0.05


class _Plan(NamedTuple):
    levers: tuple[Lever, ...]
    rows: int
    memory: StepMemory
    setup: Setup | None
    """None if there is no code for it."""


class Planner:
    def __init__(self, facts: TensorFacts, work: Work, memory: StepMemory) -> None:
        self._facts, self._work, self._memory = facts, work, memory
        self._rows = work.batch.rows if work.batch else 1
        self._levers = sorted(levers_for(facts, work), key=lambda lever: lever.burden)

    def remedies(self) -> tuple[Remedy, ...]:
        """Returns the cure first, then what each other change would do by itself."""
        cures = [plan for plan in map(self._cure, self._combinations()) if plan]
        best = next((plan for plan in cures if plan.setup), None) or next(iter(cures), None)
        others: dict[str, _Plan] = {}
        for lever in self._levers:
            plan = self._plan((lever,), self._rows)
            saving = self._memory.peak(self._rows) - plan.memory.peak(self._rows)
            is_new = not (best and lever in best.levers)
            if is_new and saving > self._facts.room * _WORTH_LISTING:
                key = "inputs" if lever.group == "inputs" else lever.action
                if key not in others or (self._fits(plan) and not self._fits(others[key])):
                    others[key] = plan
        # Those that are enough come by their cost, the rest by what they return.
        ranked = sorted(
            others.values(), key=lambda p: 0 if self._fits(p) else p.memory.peak(p.rows)
        )
        first = self._remedy(best) if best else larger_gpu(self._facts, self._memory.peak(1))
        return (first, *map(self._remedy, ranked))

    def _combinations(self) -> list[tuple[Lever, ...]]:
        usable = [lever for lever in self._levers if lever.is_at_hand]
        found = [
            levers
            for count in range(_MOST_AT_ONCE + 1)
            for levers in itertools.combinations(usable, count)
            if len({lever.group or lever.action for lever in levers}) == count
        ]
        return sorted(found, key=lambda levers: sum(lever.burden for lever in levers))

    def _cure(self, levers: Sequence[Lever]) -> _Plan | None:
        memory = self._changed(levers)
        largest = memory.largest(self._facts.room)
        if levers and largest >= self._rows * _MARGIN:
            return self._plan(levers, self._rows)
        rows = smaller_batch(self._rows, largest) if largest >= _MARGIN else None
        return self._plan(levers, rows) if rows else None

    def _changed(self, levers: Sequence[Lever]) -> StepMemory:
        memory = self._memory
        for lever in levers:
            memory = lever.effect(memory)
        return memory

    def _plan(self, levers: Sequence[Lever], rows: int) -> _Plan:
        setup: Setup | None = Setup.of([self._facts.statement.text, *self._facts.setup])
        if rows != self._rows and setup:
            setup = self._with_rows(setup, rows)
        for lever in levers:
            setup = setup and lever.rewrite(setup)
        return _Plan(tuple(levers), rows, self._changed(levers), setup)

    def _with_rows(self, setup: Setup, rows: int) -> Setup | None:
        work, batch = self._work, self._work.batch
        assert batch
        is_whole = batch.data_set or work.generation
        resized = None if is_whole else batch_edits.with_batch_size(setup, work, batch.rows, rows)
        return resized or setup.at(
            self._facts.statement.text, lambda text: batch_edits.in_pieces(text, work, batch, rows)
        )

    def _fits(self, plan: _Plan) -> bool:
        return plan.memory.largest(self._facts.room) >= plan.rows

    def _remedy(self, plan: _Plan) -> Remedy:
        actions, costs = [lever.action for lever in plan.levers], [x.cost for x in plan.levers]
        if plan.rows != self._rows:
            actions.append(f"use a batch of {plan.rows:,}")
            costs += self._cost_of_batch(plan.rows)
        need, action = plan.memory.peak(plan.rows), in_words(actions)
        verdict = "" if self._fits(plan) else ", which is still too much"
        text = (
            f"{action[0].upper()}{action[1:]}: it needs {format_size(need)} (an estimate){verdict}."
        )
        edits = plan.setup.edits if plan.setup else ()
        saving = self._memory.peak(self._rows) - need
        return rewrites.draft(text, edits, promise(self._facts, saving), "; ".join(costs) or None)

    def _cost_of_batch(self, rows: int) -> Iterator[str]:
        work, steps = self._work, round(self._rows / rows)
        if work.is_inference:
            return
        if work.batch and work.batch.data_set:
            yield "about 30% slower, with the same results"
        elif work.stack == "plain":
            yield f"changes the results, unless you accumulate gradients over {steps} batches"
        else:
            yield f"with gradients accumulated over {steps} batches, it trains alike"


def promise(facts: TensorFacts, saving: float) -> int | None:
    """More than the GPU has was never held, so it is not said to be saved."""
    return round(saving) if 0 < saving <= facts.room else None


def larger_gpu(facts: TensorFacts, need: float) -> Remedy:
    size = math.ceil((need * 1.05 + (facts.failure.outside or 0)) / GIB)
    return Remedy(f"No small change makes this fit. It needs a GPU of {size:,} GiB or more.")
