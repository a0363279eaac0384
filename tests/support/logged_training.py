"""Real workers that log the seed of each identity that they train."""

from functools import partial
from unittest.mock import patch

from agespan.synth.worker import tasks


def log_training(log_path):
    """Return a context in which every build's workers append to `log_path`."""
    return patch.object(tasks, "start_worker", partial(_start_logging_worker, log_path))


def read_trained_seeds(log_path):
    return [int(line) for line in log_path.read_text().split()] if log_path.exists() else []


def _start_logging_worker(log_path, config):
    """Patch only this worker's objects, since later tests reuse its process."""
    worker = tasks.start_worker(config)  # Only the driver's process has patched this function.
    create_trainer = worker.backend._create_trainer

    def create_logging_trainer(workload):
        trainer = create_trainer(workload)
        trainer.train_identities = partial(_log_and_train, log_path, trainer.train_identities)
        return trainer

    worker.backend._create_trainer = create_logging_trainer
    return worker


def _log_and_train(log_path, train_identities, identities, seeds, exclusive_gpu):
    with log_path.open("a") as log_file:
        log_file.writelines(f"{seed}\n" for seed in seeds)
    return train_identities(identities, seeds, exclusive_gpu)
