"""Our sampler against diffusers' DDIMPipeline, on pretrained weights and the same noise, in float32."""

import argparse
import statistics
import time

import torch
from diffusers import DDIMPipeline

import fastdiff
from benchmarks.speed import workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/ddpm-cifar10-32", help="an id on the Hub, or a directory")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3, help="timed, in turn, after one that is not")
    args = parser.parse_args()
    pipeline = DDIMPipeline.from_pretrained(args.model)
    pipeline.set_progress_bar_config(disable=True)
    config, net = pipeline.unet.config, fastdiff.from_diffusers(pipeline.unet)
    sampler = fastdiff.Sampler.from_scheduler(net, pipeline.scheduler, args.steps)
    shape = args.batch, config.in_channels, config.sample_size, config.sample_size

    def sample_diffusers(generator: torch.Generator) -> torch.Tensor:
        images = pipeline(args.batch, generator, num_inference_steps=args.steps, output_type="np").images
        return 2 * torch.from_numpy(images).permute(0, 3, 1, 2) - 1

    def sample_fastdiff(generator: torch.Generator) -> torch.Tensor:
        return sampler(noise=torch.randn(shape, generator=generator)).clamp(-1, 1)

    print(workloads.describe_machine())
    seconds: dict[str, list[float]] = {"diffusers": [], "fastdiff": []}
    for seed in range(args.rounds + 1):
        results = []
        for name, sample in zip(seconds, (sample_diffusers, sample_fastdiff), strict=True):
            start = time.perf_counter()
            results.append(sample(torch.Generator().manual_seed(seed)))
            seconds[name].append(time.perf_counter() - start)
        error = results[1] - results[0]
        relative = error.norm() / results[0].norm()
        print(f"seed {seed}: largest error {error.abs().max():.1e} in [−1, 1]; relative {relative:.1e}")
    if args.rounds:
        slow, fast = (statistics.median(times[1:]) for times in seconds.values())
        print(f"diffusers {slow:.2f} s; fastdiff {fast:.2f} s; {slow / fast:.2f}×")


if __name__ == "__main__":
    main()
