"""The command line. Each failure is written out as a script, and makes the status 1."""

import argparse
import signal
import sys
from pathlib import Path

from tqdm import tqdm

from fuzzing.campaign import run_campaign
from fuzzing.exhaustive import TINY, run_exhaustively
from fuzzing.shrink import script


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzzing", description="Tries to make a schedule change an answer.")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="the folder for the scripts of failures")
    parser.add_argument("--interpret", action="store_true", help="make no machine code, which is twice as fast")
    parser.add_argument("--target", choices=["cpu", "cuda"], help="take only the programs for this one")
    parser.add_argument("--first", action="store_true", help="stop at the first failure")
    parser.add_argument("--exhaustive", type=int, metavar="STEPS", help="try every sequence on the tiny programs")
    parser.add_argument("--programs", nargs="+", choices=TINY, default=list(TINY), help="which tiny programs")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a run that is stopped still reports

    def save(failure):
        options.out.mkdir(parents=True, exist_ok=True)
        path = options.out / f"case_{failure.case}.py"
        path.write_text(script(failure))
        tqdm.write(f"{path}: {failure.kind}")

    if options.exhaustive:
        report = run_exhaustively(options.programs, options.exhaustive, options.jobs, save, options.first)
    else:
        with tqdm(total=options.cases, disable=None) as bar:
            settings = {"is_native": not options.interpret, "stops": options.first, "target": options.target}
            report = run_campaign(options.cases, options.seed, options.jobs, save, bar.update, **settings)
    print(report)
    return bool(report.kinds)


if __name__ == "__main__":
    sys.exit(main())
