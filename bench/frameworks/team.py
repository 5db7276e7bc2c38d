"""One start of each variant of a workload, and the turns that they take."""

import contextlib
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from .catalogue import IN_ONE_PROCESS, Workload
from .nvml import Nvml
from .remote import FIGURES, FIRST_RUN, REST, WARM_UP, Worker, WorkerError, timeout_s

LEAST_ROUNDS = 3

# What became of each variant.
Outcomes = dict[str, dict[str, Any]]


@contextlib.contextmanager
def _failure_printed() -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        print(error, file=sys.stderr, flush=True)


class Team:
    def __init__(self, workload: Workload, nvml: Nvml, stack: ExitStack) -> None:
        self.workload, self._nvml = workload, nvml
        variants = workload.variants
        self._is_one_process = variants[0] in IN_ONE_PROCESS
        self._workers: dict[str, Worker] = {}
        for together in [variants] if self._is_one_process else [(each,) for each in variants]:
            worker = stack.enter_context(Worker(workload.name, *together))
            self._workers |= dict.fromkeys(together, worker)
        self._outcomes: Outcomes = {each: {"runs": [], "peak_bytes": 0} for each in variants}
        # A program with varying shapes waits for its team's turn: together they overfill the card.
        if not workload.varies:
            self._begin_first_run()

    def wait_until_ready(self, deadline: float) -> None:
        for worker in dict.fromkeys(self._workers.values()):
            with _failure_printed():
                worker.shape = worker.answer(until=deadline)
        if not self.workload.varies:
            self._await_first_run()

    def _alive(self) -> list[str]:
        return [variant for variant, worker in self._workers.items() if not worker.error]

    def _begin_first_run(self) -> None:
        for variant in self._alive():
            self._workers[variant].tell(variant, FIRST_RUN)

    def _await_first_run(self) -> None:
        deadline = time.monotonic() + timeout_s(FIRST_RUN)
        for worker in self._workers.values():
            if not worker.error:
                with _failure_printed():
                    worker.answer(until=deadline)

    @contextlib.contextmanager
    def _watching_memory(self, variant: str) -> Iterator[None]:
        if self._is_one_process:
            yield
            return
        with self._nvml.sampling(self._workers[variant].pid) as readings:
            yield
        outcome = self._outcomes[variant]
        outcome["peak_bytes"] = max(outcome["peak_bytes"], *readings)

    def _time_slice(self, variant: str, index: int) -> float:
        worker = self._workers[variant]
        if worker.shape["rests"]:
            worker.ask(variant, WARM_UP)
        with self._watching_memory(variant):
            time_s: float = worker.ask(variant, str(index))["time_s"]
        if worker.shape["rests"]:
            worker.ask(variant, REST)
        return time_s

    def _one_round(self, slices: int, chance: random.Random) -> dict[str, list[float]]:
        """One run of each variant, a slice at a time. The order is shuffled, to favour none."""
        order = self._alive()
        runs: dict[str, list[float]] = {variant: [] for variant in order}
        for index in range(slices):
            # The host's speed drifts, so the variants idle together and then run back to back.
            time.sleep(self.workload.idle_s)
            chance.shuffle(order)
            for variant in order:
                runs[variant].append(self._time_slice(variant, index))
        return runs

    def _take_turns(self, seconds: float) -> None:
        shape, chance = self._workers[self._alive()[0]].shape, random.Random()
        if not shape["rests"]:
            self._one_round(shape["slices"], chance)
        deadline, rounds = time.monotonic() + seconds, 0
        while rounds < LEAST_ROUNDS or time.monotonic() < deadline:
            for variant, run in self._one_round(shape["slices"], chance).items():
                self._outcomes[variant]["runs"].append(run)
                self._outcomes[variant]["units"] = shape["units"]
            rounds += 1

    def _read_memory_figures(self, variant: str) -> None:
        worker = self._workers[variant]
        self._outcomes[variant] |= worker.ask(variant, FIGURES)
        self._outcomes[variant]["last_bytes"] = self._nvml.process_bytes(worker.pid)

    def measure(self, longer: int) -> Outcomes:
        """Ends the team's processes too."""
        if self.workload.varies:
            with ExitStack() as stack:
                for variant in self._alive():
                    stack.enter_context(self._watching_memory(variant))
                self._begin_first_run()
                self._await_first_run()
            for outcome in self._outcomes.values():
                outcome["first_peak_bytes"] = outcome["peak_bytes"]
        if len(self._alive()) > 1:
            with _failure_printed():
                self._take_turns(self.workload.seconds * longer)
        for variant, worker in self._workers.items():
            if self.workload.varies and not worker.error:
                with _failure_printed():
                    self._read_memory_figures(variant)
            worker.stop()
            self._outcomes[variant]["error"] = worker.error
        return self._outcomes
