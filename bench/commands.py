"""Time the commands that load no model, each beside a lower bound for its work: python -m bench.commands"""

import argparse
import hashlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

import agespan
from agespan.common.hashing import compute_sha256
from agespan.manifests.build_state.sharding import ShardGroup, write_manifest, write_shards_and_rows
from agespan.manifests.dataset import Dataset
from agespan.manifests.images import encode_jpeg
from agespan.manifests.schema import DatasetInfo, ManifestRow, ShardInfo

_PHOTOS_PER_IDENTITY = 10
_IMAGES_PER_IDENTITY = 25
_SOURCE_PHOTO_COUNT = 2
_REAL_PHOTO_COUNT = 5
_IDENTITIES_PER_SHARD_GROUP = 160
_JPEG_BYTES = 4000  # A small portrait, so that hashing hides as little as possible of an audit's overhead.
_SPAWN_CONTEXT = multiprocessing.get_context("spawn")


class _CommandBenchmark(NamedTuple):
    item_count: int
    write_inputs: Callable[[Path, int], list[Path]]
    """Writes that many items under a directory, and returns the command's arguments."""
    run_baseline: Callable[..., None]
    """Does the least work that the command could, given the same arguments."""


class _ProcessCost(NamedTuple):
    seconds: float
    peak_mib: float


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def _time_cli(*arguments: object) -> _ProcessCost:
    command = [sys.executable, "-m", "agespan", *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return _ProcessCost(time.perf_counter() - start_time, usage.ru_maxrss / 1024)


def _write_photos(directory: Path, photo_count: int) -> list[Path]:
    jpeg = encode_jpeg(np.zeros((112, 112, 3), np.uint8), synthetic=False)
    for index in range(photo_count):
        identity_directory = directory / f"identity {index // _PHOTOS_PER_IDENTITY}"
        identity_directory.mkdir(exist_ok=True)
        (identity_directory / f"{index}.jpg").write_bytes(jpeg)
    return [directory]


def _read_photos(directory: Path) -> None:
    for path in directory.glob("*/*"):
        path.read_bytes()


def _write_scores(directory: Path, score_count: int) -> list[Path]:
    rng = np.random.default_rng(0)
    scores_by_path = {
        directory / "genuine.txt": rng.normal(0.6, 0.15, score_count // 10),
        directory / "impostor.txt": rng.normal(0, 0.1, score_count * 9 // 10),
    }
    options = pyarrow.csv.WriteOptions(include_header=False)
    for path, scores in scores_by_path.items():
        pyarrow.csv.write_csv(pa.table({"score": scores.round(6)}), path, options)
    return list(scores_by_path)


def _parse_and_sort_scores(*paths: Path) -> None:
    for path in paths:
        table = pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(column_names=["score"]))
        np.sort(table["score"].to_numpy())


def _write_dataset(directory: Path, image_count: int) -> list[Path]:
    """Write a dataset that passes its audit, with random bytes as images."""
    dataset = Dataset(directory)
    identities = list(range(image_count // _IMAGES_PER_IDENTITY))
    groups = [
        ShardGroup("test", index, dict.fromkeys(group_identities, ""))
        for index, group_identities in enumerate(batched(identities, _IDENTITIES_PER_SHARD_GROUP))
    ]
    shards: dict[str, ShardInfo] = {}
    with ProcessPoolExecutor(mp_context=_SPAWN_CONTEXT) as pool:
        for group_shards in pool.map(partial(_write_shard_group, dataset), groups):
            shards |= group_shards
    info = DatasetInfo(
        complete=True,
        recipe={},
        models={},
        identities={"test": identities},
        manifest_sha256=write_manifest(dataset, groups),
        shards=shards,
    )
    dataset.write_info(info.with_seal())
    return [directory]


def _write_shard_group(dataset: Dataset, group: ShardGroup) -> dict[str, ShardInfo]:
    rows = []
    images = {}
    for identity in group.digests_by_identity:
        for index in range(_IMAGES_PER_IDENTITY):
            key = f"{identity:06d}_old_{index:03d}"
            image = os.urandom(_JPEG_BYTES)
            images[f"{key}.jpg"] = image
            images[f"{key}.portrait.jpg"] = image
            row = ManifestRow(key, identity, "test", "real", "source", sha256=compute_sha256(image))
            if index >= _REAL_PHOTO_COUNT:
                row = replace(row, kind="synthetic", role="probe", portrait_sha256=row.sha256)
            elif index >= _SOURCE_PHOTO_COUNT:
                row = replace(row, role="gallery")
            rows.append(row)
    return write_shards_and_rows(dataset, group, rows, images)


def _hash_shards(directory: Path) -> None:
    for path in directory.glob("*/*.tar"):
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")


_BENCHMARKS = {
    "inspect": _CommandBenchmark(100_000, _write_photos, _read_photos),
    "metrics": _CommandBenchmark(10_000_000, _write_scores, _parse_and_sort_scores),
    "audit": _CommandBenchmark(1_000_000, _write_dataset, _hash_shards),
}


def _measure_command(name: str, item_count: int) -> str:
    """Return a table row for the command `name` on `item_count` items."""
    benchmark = _BENCHMARKS[name]
    with tempfile.TemporaryDirectory() as directory:
        # A command's peak memory includes that of the process that started it, so this one is kept small.
        with ProcessPoolExecutor(1, _SPAWN_CONTEXT) as pool:
            inputs = pool.submit(benchmark.write_inputs, Path(directory), item_count).result()
        benchmark.run_baseline(*inputs)  # It fills the page cache for all three timings.
        baseline_seconds = _time_call(partial(benchmark.run_baseline, *inputs))
        cli_cost = _time_cli(name, *inputs, "--json")
        api_seconds = _time_call(partial(getattr(agespan, name), *inputs))
    times = "".join(f"{seconds:9.2f}{seconds / baseline_seconds:7.1f}×" for seconds in (api_seconds, cli_cost.seconds))
    return f"{name:8}{item_count:12,}{baseline_seconds:9.2f}{times}{cli_cost.peak_mib:8.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=_BENCHMARKS)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the input size; 1%% of it is timed too")
    options = parser.parse_args()
    help_seconds = min(_time_cli("--help").seconds for _ in range(3))
    print(f"agespan --help: {help_seconds:.2f} s")
    print(f"{'':8}{'items':>12}{'baseline':>9}{'API':>9}{'':8}{'command':>9}{'':8}{'MiB':>8}")
    item_count = _BENCHMARKS[options.command].item_count * options.scale
    print(_measure_command(options.command, round(item_count / 100)))
    print(_measure_command(options.command, round(item_count)))


if __name__ == "__main__":
    main()
