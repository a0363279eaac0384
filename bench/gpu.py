"""Every check and figure that needs a GPU. It prints the tables of docs/performance.md.

Each part is sized for ten minutes on an H100. With --results, the tables also have the parts of earlier commands.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch

from agespan.config.recipe import load_recipe, parse_overrides
from bench import baseline, edit, matcher
from bench.gpu_tables import MEMORY_GOALS_GIB, format_tables
from bench.identity import time_identity
from bench.measurement import GIB, HAS_GPU, Benchmark, describe_machine, measure_benchmarks
from bench.models import BenchmarkModels
from bench.whole_run import RunWorkload, measure_run
from bench.workload import IdentityWorkload, load_row_recipe

SPEED_PARTS = ("full", "fast", "matcher", "edits")
PARTS = ("tests", *SPEED_PARTS, "run-paper", "run-fast", "memory")

_SMALL_OVERRIDES = {
    "personalize.steps": 2,
    "sample.steps": 2,
    "regularization.steps": 2,
    "regularization.per_group": 1,
    "edit.steps": 2,
    "editor": {"size": 32, "width": 16},
    "finetune.steps": 2,
    "finetune.batch": 4,
}
# The whole regularization set would take half of a part's time, and is made once however many identities follow.
_RUN_OVERRIDES = {"workers": 1, "regularization.per_group": 16}
_RUN_IDENTITY_COUNTS = {"paper": 5, "fast": 8}
_MEMORY_OVERRIDES = {"personalize.steps": 3, "sample.steps": 2, "regularization.steps": 2, "compile": "never"}


class GpuBenchmark:
    """Runs the parts of the benchmark, with its models and outputs under `directory`."""

    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self._options = options
        self._directory = directory
        self._models = BenchmarkModels(directory, options.small)
        self._overrides = dict(_SMALL_OVERRIDES) if options.small else {}
        self._overrides |= parse_overrides(options.set)

    def run_parts(self, parts: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name and the result of each part."""
        if "tests" in parts:
            yield "tests", {"ok": _run_gpu_tests()}
        yield from self._measure_speed([part for part in SPEED_PARTS if part in parts])
        for preset in ("paper", "fast"):
            if f"run-{preset}" in parts:
                compile_setting = "always" if HAS_GPU else "never"
                yield f"run-{preset}", measure_run(self._create_run(preset, {"compile": compile_setting}))
        if "memory" in parts:
            yield "memory", {preset: self._measure_memory(preset, gib) for preset, gib in MEMORY_GOALS_GIB.items()}

    def _measure_speed(self, parts: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        benchmarks = {(part, side): benchmark for part in parts for side, benchmark in self._list_benchmarks(part)}
        # The long warm-ups come first, so that --jobs overlaps them.
        ordered = dict(sorted(benchmarks.items(), key=lambda item: not _is_compiled(item[0][1])))
        measurements = measure_benchmarks(ordered, self._options.jobs)
        for part in parts:
            keys = [key for key in benchmarks if key[0] == part]
            sides = {key[1]: asdict(measurements[key]) for key in keys if key in measurements}
            yield part, {"ok": len(sides) == len(keys), "sides": sides}

    def _list_benchmarks(self, part: str) -> Iterator[tuple[str, Benchmark]]:
        if part == "matcher":
            recipe = load_recipe("paper", {"finetune.batch": 128, "finetune.steps": 200} | self._overrides)
            training = matcher.MatcherWorkload(self._directory, recipe.finetune, recipe.compile)
            yield "agespan", partial(matcher.time_matcher_step, training)
            yield "stock", partial(matcher.time_plain_step, training)
        elif part == "edits":
            recipe = load_recipe("paper", self._overrides)
            yield (
                "diffusion",
                partial(edit.time_diffusion_edit, recipe, self._models.generator_path, self._options.small),
            )
            yield "network", partial(edit.time_network_edit, recipe, self._options.small)
            yield "editor training", partial(edit.time_editor_training, recipe, self._options.small)
        else:
            yield from self._list_identity_benchmarks(part)

    def _list_identity_benchmarks(self, row: str) -> Iterator[tuple[str, Benchmark]]:
        recipe = load_row_recipe(row, self._overrides)
        workload = IdentityWorkload(self._models.generator_path, self._models.resolution, self._directory / row, recipe)
        workload.write_photos()
        yield "agespan", partial(time_identity, workload)
        if self._options.peers:
            for variant in get_args(baseline.TrainingVariant):
                yield (
                    f"{variant} training",
                    partial(baseline.time_baseline_training, workload, self._options.peers, variant),
                )
            yield "stock sampling", partial(baseline.time_baseline_sampling, workload, False)
            yield "tuned and compiled sampling", partial(baseline.time_baseline_sampling, workload, True)

    def _create_run(self, preset: str, part_overrides: dict[str, Any]) -> RunWorkload:
        overrides = _RUN_OVERRIDES | self._models.recipe_overrides | {"photos.people": _RUN_IDENTITY_COUNTS[preset]}
        overrides |= {"device": "cuda" if HAS_GPU else "cpu"} | part_overrides | self._overrides
        return RunWorkload(self._models.photo_directory, self._models.replacement_directory, preset, overrides)

    def _measure_memory(self, preset: str, limit_gib: float) -> dict[str, Any]:
        """Build briefly with `cluster.gpu_share` set to `limit_gib`, to get the batches of a GPU of that size."""
        gpu_fraction = min(limit_gib * GIB / torch.cuda.get_device_properties(0).total_memory, 1) if HAS_GPU else 1
        workload = self._create_run(preset, _MEMORY_OVERRIDES | {"cluster.gpu_share": gpu_fraction})
        return measure_run(workload, finetune=False)


def _run_gpu_tests() -> bool:
    """Run the tests marked `gpu`. Only their modules are collected, since a GPU image may lack other libraries."""
    root = Path(__file__).parents[1]
    paths = [str(path) for path in sorted(root.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *paths]
    return subprocess.run(command, cwd=root, stdout=sys.stderr).returncode == 0


def _is_compiled(side: str) -> bool:
    return side in ("agespan", "diffusion") or "compiled" in side


def _parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="all by default")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="examples/dreambooth in a clone of diffusers")
    parser.add_argument("--results", type=Path, metavar="DIR", help="keeps each part's result as JSON")
    parser.add_argument("--small", action="store_true", help="use the demo's models and a few steps, as on a CPU")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes warm up at once")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of the recipe")
    options = parser.parse_args(arguments)
    if not HAS_GPU and not options.small:
        print("There is no GPU, so this run is scaled down, as with --small.", file=sys.stderr)
        options.small = True
    return options


def main(arguments: list[str] | None = None) -> int:
    options = _parse_arguments(arguments)
    with tempfile.TemporaryDirectory() as directory:
        result_directory = options.results or Path(directory, "results")
        result_directory.mkdir(parents=True, exist_ok=True)
        machine = describe_machine() + (", scaled down" if options.small else "")
        is_ok = True
        for part, result in GpuBenchmark(options, Path(directory)).run_parts(options.parts or list(PARTS)):
            (result_directory / f"{part}.json").write_text(json.dumps({"machine": machine, **result}, indent=1))
            is_ok &= result.get("ok", True)
        paths = {part: result_directory / f"{part}.json" for part in PARTS}
        print(format_tables({part: json.loads(path.read_text()) for part, path in paths.items() if path.exists()}))
    return 0 if is_ok else 1


if __name__ == "__main__":
    sys.exit(main())
