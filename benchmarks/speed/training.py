"""Times training with clozekit and with transformers' Trainer. Each run is a separate, sequential process."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.support import jobs
from benchmarks.support.job_runner import IMPLEMENTATIONS, is_reference, measure_job
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments
from clozekit.modeling.device import DeviceContext
from clozekit.schemas.option_groups import DeviceOptions

# Each round runs all jobs, so that a benchmark that reaches its time limit has the most important comparisons.
ROUNDS = {
    "cpu": [["clozekit", "reference-tuned", "reference-tuned-eager", "reference-frozen", "reference-defaults"]],
    "cuda": [
        ["clozekit-compiled", "reference-tuned-compiled"],
        ["clozekit", "reference-tuned"],
        ["reference-defaults"],
    ],
}
GPU_JOB_NAMES = ["modern-base", "classify", "roberta-base", "qa", "modern-mini"]  # those with a target are first
COLUMNS = [
    *("job", "implementation", "ms per step", "ratio", "process, s", "ratio", "first step, s", "peak MB"),
    *("tokens/s", "of peak FLOP/s", "score"),
]


def measure_peak_flops(device_context):
    """Return the FLOP/s of the fastest of ten large matrix multiplications."""
    size = 8192 if device_context.is_gpu else 1536
    matrix = torch.randn(size, size, device=device_context.device).to(device_context.dtype)
    durations = []
    for _ in range(10):
        start_time = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()  # item() synchronizes the device
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def format_cells(name, implementation, job, measurement, baseline, peak_flops):
    throughput = utilization = ""
    if name in jobs.PRETRAINING_SPECS:
        throughput = f"{job['batch_size'] * job['max_length'] / measurement.seconds_per_step:,.0f}"
        if not is_reference(implementation):
            utilization = f"{jobs.compute_flops_per_step(name, job) / measurement.seconds_per_step / peak_flops:.0%}"
    return [
        name,
        implementation,
        f"{measurement.seconds_per_step * 1000:,.1f}",
        f"{measurement.seconds_per_step / baseline.seconds_per_step:.2f}",
        f"{measurement.process_seconds:.1f}",
        f"{measurement.process_seconds / baseline.process_seconds:.2f}",
        f"{measurement.seconds_to_first_step:.1f}",
        f"{measurement.peak_memory_mb:,}",
        throughput,
        utilization,
        f"{measurement.score:.3f}",
    ]


def build_job(name, arguments, device_context, work_directory):
    builder = jobs.build_pretraining_job if name in jobs.PRETRAINING_SPECS else jobs.build_finetuning_job
    job = builder(name, device_context.is_gpu, arguments.data, work_directory)
    if arguments.steps and "steps" in job:
        job["steps"] = arguments.steps
    if arguments.batch_size:
        job["batch_size"] = arguments.batch_size
    job |= {"device": arguments.device, "precision": device_context.precision}
    return job | {"seed": arguments.seed, "out": work_directory / "out"}


def run_jobs(arguments, work_directory):
    """Print a table row for each run that ends within `arguments.minutes`, and return the names of the failed runs."""
    device_context = DeviceContext.from_options(DeviceOptions(device=arguments.device, precision=arguments.precision))
    deadline, peak_flops = time.monotonic() + 60 * arguments.minutes, measure_peak_flops(device_context)
    cpu_line = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{cpu_line.partition(': ')[2]}; {device_context}; {versions}; peak {peak_flops / 1e9:,.0f} GFLOP/s")
    print_header(*COLUMNS)
    use_bf16, baselines, failed_runs = device_context.precision == "bf16", {}, []
    for implementations in [arguments.implementations] if arguments.implementations else ROUNDS[arguments.device]:
        for name in arguments.jobs:
            job = build_job(name, arguments, device_context, work_directory)
            for implementation in implementations:
                if implementation == "reference-frozen" and name in jobs.PRETRAINING_SPECS:
                    continue
                shutil.rmtree(job["out"], ignore_errors=True)
                try:
                    measurement = measure_job(implementation, job, use_bf16, timeout=deadline - time.monotonic())
                except ChildProcessError as error:
                    print(error, file=sys.stderr)
                    failed_runs.append(f"{name} ({implementation})")
                except subprocess.TimeoutExpired:
                    print(f"\nReached --minutes {arguments.minutes:g}; the remaining runs are skipped.")
                    return failed_runs
                else:
                    baseline = baselines.setdefault((name, implementation.endswith("compiled")), measurement)
                    print_row(*format_cells(name, implementation, job, measurement, baseline, peak_flops))
    return failed_runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="Default: the fastest on the device.")
    parser.add_argument("--jobs", nargs="+", choices=jobs.JOB_NAMES, help="Default: all, or five on a GPU.")
    parser.add_argument(
        "--implementations", "--sides", nargs="+", choices=IMPLEMENTATIONS, help="Ratios are relative to the first."
    )
    parser.add_argument("--steps", type=int, help="Optimizer steps of each pretraining job, for a smoke test.")
    parser.add_argument("--batch-size", type=int, help="Batch size of each job, for a smoke test.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=600, help="Time limit. Later runs are skipped.")
    arguments = parse_arguments(parser, requires_data=False)
    arguments.jobs = arguments.jobs or (GPU_JOB_NAMES if arguments.device == "cuda" else jobs.JOB_NAMES)
    with tempfile.TemporaryDirectory() as work_directory:
        failed_runs = run_jobs(arguments, Path(work_directory))
    if failed_runs:
        sys.exit(f"Failed runs: {', '.join(failed_runs)}")


if __name__ == "__main__":
    main()
