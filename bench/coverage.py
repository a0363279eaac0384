"""Measure how often the 95% intervals contain the true FNMR and its true change: python -m bench.coverage"""

import argparse

from tests.support.populations import POPULATIONS, estimate_true_rates, measure_coverage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", dest="trial_count", type=int, default=500)
    parser.add_argument("--people", dest="identity_counts", type=int, nargs="+", default=[6, 10, 30, 100])
    arguments = parser.parse_args()
    for population in POPULATIONS:
        true_rates = estimate_true_rates(population)
        for identity_count in arguments.identity_counts:
            coverage = measure_coverage(population, identity_count, arguments.trial_count, true_rates)
            print(
                f"FNMR {true_rates.fnmr:.3f}, {identity_count} identities of {population.photos_per_identity} photos: "
                f"{coverage.fnmr:.1%}; change {coverage.change:.1%}"
            )


if __name__ == "__main__":
    main()
