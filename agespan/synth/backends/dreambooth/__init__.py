"""Fine-tune the generator on each identity, then sample it at the target ages.

`backend` connects a worker to `batch_trainer` and `batch_sampler`, which fit the work into GPU memory. `trainer` has
the training step, and `losses` has the terms of its objective.
"""
