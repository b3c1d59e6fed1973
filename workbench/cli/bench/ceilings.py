"""Measure this CPU's ceilings anew, and check that no library beats them."""

import argparse

from workbench.machine import measured_ceilings
from workbench.studies.ceilings import challenge

_NOISE = 1.15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="small matrices, to try the command")
    parser.epilog = f"Exit status 1 if a library reaches over {_NOISE} times a ceiling."


def run(arguments: argparse.Namespace) -> int:
    ceilings = measured_ceilings(refresh=True)
    table = challenge(ceilings, 256 if arguments.quick else 2048)
    if ceilings.busy:
        print("The machine was busy, so these ceilings may be too low, and are not kept.")
    print("GB/s for memory, G operations/s for arithmetic")
    rates = {name: table[name].map("{:,.0f}".format) for name in ("ceiling", "reached")}
    print(table.assign(**rates, share=table.share.map("{:.0%}".format)).to_string(index=False))
    return int((table.share > _NOISE).any())
