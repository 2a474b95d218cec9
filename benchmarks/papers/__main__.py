"""Fast-DDPM's Tables 1 to 5 and the heat paper's Table 1. See docs/papers.md.

Each model and score is kept in OUT/SCALE under its settings, so a second run repeats only what has changed.
"""

import argparse
from fnmatch import fnmatch

from benchmarks.common.datasets import make_parser
from benchmarks.papers import report
from benchmarks.papers.jobs import JOBS, get_result_path, run_jobs
from benchmarks.papers.runs import Setup
from benchmarks.papers.scales import SCALES, with_iterations
from fastdiff import InputError
from fastdiff.checkpoints.serialisation import read_json
from fastdiff.inference.device import choose_device


def _make_setup(args: argparse.Namespace) -> Setup:
    if not args.data.is_dir():
        raise InputError(f"{args.data}: no such directory. docs/papers.md says what DATA must hold")
    scale = SCALES[args.scale]
    if args.iterations:
        scale = with_iterations(scale, args.iterations)
    return Setup(args.data.resolve(), args.out.resolve() / args.scale, scale, str(choose_device(args.device)))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--scale", default="miniature", choices=list(SCALES))
    parser.add_argument(
        "--only", nargs="+", default=["*"], help="jobs to run, such as 'denoise-*' or lidc-heat"
    )
    parser.add_argument("--iterations", type=int, help="for each model; DDPM takes five times as many")
    parser.add_argument("--device")
    args = parser.parse_args()
    names = [name for name in JOBS if any(fnmatch(name, pattern) for pattern in args.only)]
    if not names:
        parser.error(f"--only matches no job. They are: {', '.join(JOBS)}")
    try:
        setup = _make_setup(args)
        run_jobs(setup, [name for name in names if not get_result_path(setup, name).exists()])
    except InputError as error:
        parser.exit(2, f"{error}\n")
    results = {name: read_json(path) for name in JOBS if (path := get_result_path(setup, name)).exists()}
    report.write_report(results, setup)


if __name__ == "__main__":
    main()
