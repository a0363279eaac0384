"""Train one of the demo's four models, or all of them, and write the files to `agespan/demo_data/models`."""

import argparse
from pathlib import Path

import cv2
import torch

from agespan import demo_data
from scripts.demo_models import age, detector, generator, matcher

TRAINING_FUNCTIONS = {
    "detector": detector.train_detector,
    "matcher": matcher.train_matcher,
    "age": age.train_age_estimator,
    "generator": generator.train_generator,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=TRAINING_FUNCTIONS, help="the model to train (default: all)")
    parser.add_argument("--out", type=Path, default=Path(demo_data.__file__).parent / "models", help="output directory")
    arguments = parser.parse_args()
    # The rounding of a sum depends on the thread count, and the weights must be reproducible.
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    model_names = [arguments.model] if arguments.model else list(TRAINING_FUNCTIONS)
    for model_name in model_names:
        TRAINING_FUNCTIONS[model_name](arguments.out)


if __name__ == "__main__":
    main()
