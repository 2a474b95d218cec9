"""Time fastdiff and its baselines in interleaved rounds, so that changes in machine load affect all equally.

python -m benchmarks.speed.compare network denoise:1x512x512 --scan ct.nii.gz --baselines openvino-int8
python -m benchmarks.speed.compare training denoise segment paper:2x128x128
"""

import argparse
import statistics
import time

from benchmarks.speed import models, workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["network", "sampling", "training"])
    parser.add_argument(
        "cases", nargs="+", help="NAME:BATCHxHEIGHTxWIDTH, for a size, task or model directory"
    )
    parser.add_argument("--scan", help="whose slices a network gets; default: noise")
    parser.add_argument("--baselines", nargs="*", help="default: all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=1, help="in a row, in each round")
    args = parser.parse_args()
    sampling = args.workload != "training"
    all_baselines = [*workloads.BASELINES[args.device]] if sampling else workloads.TRAINERS[args.device]
    fastdiff_names = [
        name for name in workloads.FASTDIFF_CONFIGS[args.device] if sampling or name in all_baselines
    ]
    names = dict.fromkeys([*fastdiff_names, *(all_baselines if args.baselines is None else args.baselines)])
    print(workloads.describe_machine())

    for case in args.cases:
        network, _, sides = case.partition(":")
        model = models.resolve_model(network, args.device, args.steps)
        shape = tuple(map(int, sides.split("x"))) if sides else models.get_training_shape(model)
        workload_input = (
            models.make_network_input(model, shape, args.scan) if args.workload == "network" else shape
        )
        calls = {}
        for name in names:
            try:
                calls[name] = workloads.BUILDERS[args.workload](name, model, workload_input)
            except NotImplementedError as error:
                print(f"{case:18} {name:22} {error}")
        results = {name: call().detach().float() for name, call in calls.items()}  # also the warm-up
        if args.device == "cuda":
            for call in calls.values():
                call()  # the second call captures the graph
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(args.rounds):
            for name, call in calls.items():
                time.sleep(0.05)  # lets the previous baseline's threads stop spinning
                for _ in range(args.calls):
                    start = time.perf_counter()
                    call()
                    times[name].append(time.perf_counter() - start)
        for name, seconds in times.items():
            median, reference = statistics.median(seconds), results.get("fastdiff-fp32", results["fastdiff"])
            ratio = median / statistics.median(times["fastdiff"])
            line = f"{case:18} {name:22} {1000 * median:10.1f} ms  {ratio:5.2f}×"
            relative_error = (results[name] - reference).norm() / reference.norm()
            print(line + (f"  differs by {relative_error:.0e}" if sampling else ""), flush=True)


if __name__ == "__main__":
    main()
