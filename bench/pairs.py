"""Time the exact all-pairs error rates against the matrix product alone: python -m bench.pairs"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.pairs import EmbeddedSamples, Pairing
from agespan.evaluation.statistics.rates import DEFAULT_FMRS
from agespan.evaluation.statistics.summary import ComparisonSummary

_BLOCK_SIZES = (1024, 4096)
_KIB_PER_GIB = 2**20


def _measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def _sample_embeddings(identity_labels: np.ndarray, centres: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one unit vector near the centre of each of `identity_labels`."""
    dimension_count = centres.shape[1]
    noise_scale = (dimension_count / 20) ** 0.25
    embeddings = centres[identity_labels]
    embeddings += rng.standard_normal(embeddings.shape, np.float32) * noise_scale
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return embeddings


def _multiply_blocks(embeddings: np.ndarray, block_size: int) -> None:
    """Compute the similarity of each pair once, block by block, and discard it."""
    for row_start in range(0, len(embeddings), block_size):
        rows = embeddings[row_start : row_start + block_size]
        for column_start in range(row_start, len(embeddings), block_size):
            columns = embeddings[column_start : column_start + block_size]
            np.matmul(rows, columns.T)


def _print_fnmrs(pairing: Pairing) -> None:
    rates = Comparison(pairing).rates
    fnmrs = [f"{rates.compute_operating_point(fmr).fnmr:.4f}" for fmr in DEFAULT_FMRS]
    print(f"{rates.impostor_pair_count:,} impostor pairs; FNMR", *fnmrs)


def _print_eer(pairing: Pairing) -> None:
    """Compute the whole summary, including curves and intervals, and print its EER."""
    summary = ComparisonSummary(Comparison(pairing), seed=0)
    summary.describe_operating_points(summary.estimate_fnmrs())
    print(f"EER {summary.metrics['eer']:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embeddings", dest="embedding_count", type=int, default=50_000)
    parser.add_argument("--dimensions", dest="dimension_count", type=int, default=512)
    parser.add_argument("--people", dest="identity_count", type=int, default=5000)
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    identity_labels = rng.integers(arguments.identity_count, size=arguments.embedding_count)
    centres = rng.standard_normal((arguments.identity_count, arguments.dimension_count), np.float32)
    embeddings = _sample_embeddings(identity_labels, centres, rng)
    samples = EmbeddedSamples(embeddings, identity_labels, np.zeros_like(identity_labels))
    pairing = Pairing(samples, None, arguments.identity_count)

    product_seconds = min(_measure_seconds(partial(_multiply_blocks, embeddings, size)) for size in _BLOCK_SIZES)
    print(f"Matrix product: {product_seconds:.1f} s")
    for label, print_rates in (("FNMR and rank 1", _print_fnmrs), ("With EER, curves and intervals", _print_eer)):
        seconds = _measure_seconds(partial(print_rates, pairing))
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _KIB_PER_GIB
        print(f"{label}: {seconds:.1f} s, {seconds / product_seconds:.2f}× the product; peak memory {peak_gib:.2f} GiB")


if __name__ == "__main__":
    main()
