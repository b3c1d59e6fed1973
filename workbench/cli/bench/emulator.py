"""Time the emulator beside Triton's interpreter. This says nothing of any GPU's speed."""

import argparse
from statistics import geometric_mean, median

import pandas as pd

from workbench.cli.bench.scorecard import Targets
from workbench.experiment.analysis.tables import as_text
from workbench.machine import this_machine
from workbench.studies.emulator_speed import WORKLOADS, tensor_cores, time_call, worker
from workbench.triton_support import require_triton

_ROUNDS = 3
_LARGER = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to try the command")
    parser.epilog = "Exit status 1 if an answer is wrong. A missed target is only reported."


def run(arguments: argparse.Namespace) -> int:
    version, rounds = require_triton().__version__, 1 if arguments.quick else _ROUNDS
    rows, all_right = [], True
    with worker(interpreted=False) as ours, worker(interpreted=True) as theirs:
        for name, workload in WORKLOADS.items():
            size = 1 if arguments.quick else workload.size
            first = ours.submit(time_call, name, size).result()
            turns = [(theirs, size), (ours, size), (ours, _LARGER * size)]
            timings = [
                [side.submit(time_call, name, n).result() for side, n in turns]
                for _ in range(rounds)
            ]
            all_right &= all(timing.is_right for each in timings for timing in each)
            interpreted, emulated, larger = zip(*timings, strict=True)
            rows.append(
                {
                    "kernel": name if arguments.quick else workload.label,
                    "interpreter s": median(timing.seconds for timing in interpreted),
                    "emulator s": median(timing.seconds for timing in emulated),
                    "speedup": median(slow.seconds / fast.seconds for slow, fast, _ in timings),
                    "first launch s": first.seconds,
                    "time at 10×": median(
                        large.seconds / fast.seconds for _, fast, large in timings
                    ),
                    "MB at 10×": max(timing.working_bytes for timing in larger) / 1e6,
                }
            )
    table = pd.DataFrame(rows)
    print(
        as_text(table.round(3).astype(str), [f"Medians of {rounds} rounds, in turn"], rows=None),
        end="\n\n",
    )

    products = tensor_cores(64 if arguments.quick else 1024).run(rounds=5 * rounds, ceilings=False)
    all_right &= products.ok
    print(products, end="\n\n")

    targets = Targets(arguments.quick)
    targets.at_least("over the interpreter: geometric mean", geometric_mean(table["speedup"]), 25)
    targets.at_least("over the interpreter: worst case", table["speedup"].min(), 8)
    targets.at_most("time at ten times the size", table["time at 10×"].max(), 12.5)
    targets.at_most("working memory at ten times the size", table["MB at 10×"].max(), 256, " MB")
    cost = products.speedup("model").speedup.iloc[0]
    targets.at_most("the tensor-core model, as a multiple of NumPy's f32 matmul", cost, 20)
    targets.print_targets(f"{this_machine().model}, Triton {version}")
    if not all_right:
        print("An answer was WRONG.")
    return int(not all_right)
