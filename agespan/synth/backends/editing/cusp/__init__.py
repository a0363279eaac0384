"""The CUSP editing network (Gomez-Trenado et al., ECCV 2022) and its training.

`generator` is the network, `losses` and `train` define a training step, and `training_run` runs `agespan train-editor`.
"""
