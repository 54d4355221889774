"""A long run: `python -m faults DIRECTORY`. It is made of short trials, and continues from those that are there."""

import itertools
import json
import os
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import pytest

from faults import trial
from faults.scenarios import SCENARIOS

_FAULTS = {"kills": "Kills", "cuts": "Power cuts", "outages": "Other faults"}
_COLUMNS = {
    **_FAULTS,
    "jobs": "Jobs",
    "attempts": "Attempts",
    "lost": "Lost",
    "unstarted": "Lost before they ran",
    "violations": "Violations",
}
_MOST_FALSE_STARTS = 3  # A scenario is given up when so many of its trials have injected nothing.


class LongRun:
    def __init__(self, directory, names, faults, first_seed, deadline):
        self.stop = threading.Event()
        self.totals = {name: Counter() for name in SCENARIOS}
        self._directory, self._deadline = directory, deadline
        whole = sum(SCENARIOS[name].share for name in names)
        self._wanted = {name: -(-faults * SCENARIOS[name].share // whole) for name in names}
        self._seeds = {name: itertools.count(first_seed) for name in names}
        self._under_way, self._lock = Counter(), threading.Lock()
        for file in directory.glob("*.json"):
            self._add(file.stem.rpartition("-")[0], json.loads(file.read_text()))

    def work(self):
        while chosen := self._choose():
            name, seed, count = chosen
            try:
                result = self._try(name, seed, count)
            except pytest.skip.Exception as skip:
                print(f"{name} is left out: it {skip.msg}", file=sys.stderr)
                self._wanted[name] = result = 0
            with self._lock:
                self._under_way[name] -= count
                if result:
                    self._add(name, result)

    def _choose(self):
        """The scenario that is furthest behind, so that a run which is stopped early has had a share of each."""
        with self._lock:
            done = {name: _faults_in(self.totals[name]) + self._under_way[name] for name in self._wanted}
            sound = (name for name in done if self.totals[name]["false starts"] < _MOST_FALSE_STARTS)
            behind = [name for name in sound if done[name] < self._wanted[name]]
            if not behind or self.stop.is_set() or time.monotonic() > self._deadline:
                return None
            name = min(behind, key=lambda name: done[name] / self._wanted[name])
            seed = next(seed for seed in self._seeds[name] if not (self._directory / f"{name}-{seed}.json").exists())
            self._under_way[name] += (count := min(SCENARIOS[name].length, self._wanted[name] - done[name]))
            return name, seed, count

    def _try(self, name, seed, count):
        """Only trials with an even seed have power cuts. In the others, no log has that excuse for being gone."""
        place = self._directory / f"{name}-{seed}"
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir()
        faults = SCENARIOS[name].plan(seed, count, has_cuts=seed % 2 == 0 and trial.CAN_CUT_POWER)
        try:
            result = trial.isolated(place, name, seed, faults, self.stop)
        except AssertionError as error:
            result = {"figures": {}, "violations": {"the trial has crashed": [str(error)]}}
        if result:
            place.with_suffix(".json").write_text(json.dumps(result, indent=1))
            verdict = trial.describe(result) and f"{trial.describe(result)}\nThe evidence is in {place}"
            print(f"{place.name}: {_faults_in(result['figures'])} faults. {verdict}", file=sys.stderr)
        if not (result and result["violations"]):
            shutil.rmtree(place)
        return result

    def _add(self, name, result):
        violations, is_false_start = sum(map(len, result["violations"].values())), not _faults_in(result["figures"])
        self.totals[name].update({**result["figures"], "violations": violations, "false starts": is_false_start})


def _faults_in(figures):
    return sum(figures.get(kind, 0) for kind in _FAULTS)


def _table(totals):
    rows = {SCENARIOS[name].title: figures for name, figures in totals.items() if figures}
    rows[f"All {sum(map(_faults_in, totals.values())):,} faults"] = sum(totals.values(), Counter())
    yield f"| Load | {' | '.join(_COLUMNS.values())} |"
    yield "|---|" + "---:|" * len(_COLUMNS)
    for title, figures in rows.items():
        yield f"| {title} | {' | '.join(f'{figures[column]:,}' for column in _COLUMNS)} |"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("directory", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--faults", default=10_000, help="How many the directory is to have. 0 only prints its table.")
@click.option("--only", multiple=True, type=click.Choice(list(SCENARIOS)), help="Run only these scenarios.")
@click.option("--seed", default=0, help="The first seed of each scenario.")
@click.option("--parallel", default=2 * len(os.sched_getaffinity(0)), help="Trials at once. They often wait.")
@click.option("--minutes", default=float("inf"), help="Start no trial after this long.")
def main(directory, faults, only, seed, parallel, minutes):
    directory.mkdir(parents=True, exist_ok=True)
    run = LongRun(directory, only or SCENARIOS, faults, seed, time.monotonic() + 60 * minutes)
    with ThreadPoolExecutor(parallel) as threads:
        try:
            for worker in [threads.submit(run.work) for _ in range(parallel)]:
                worker.result()
        except KeyboardInterrupt:
            print("stopped. The same command continues.", file=sys.stderr)
        finally:
            run.stop.set()
    print(*_table(run.totals), sep="\n")
    sys.exit(any(figures["violations"] for figures in run.totals.values()))


if __name__ == "__main__":
    main()
