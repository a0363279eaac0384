"""Write cartoon photos with age labels, to train and test an editor on: python -m bench.drawings --help"""

import argparse
from pathlib import Path

from tests.support.aged_photos import write_aged_photos


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--people", dest="identity_count", type=int, default=2000)
    parser.add_argument("--photos", dest="photos_per_identity", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_aged_photos(
        arguments.output_directory, arguments.identity_count, arguments.photos_per_identity, arguments.seed
    )


if __name__ == "__main__":
    main()
