"""Fine-tune a matcher on a dataset's shards, and measure it on held-out identities.

Start at `experiment`, which calls the stages in order. `margins` has the losses, and explains how to add one.
"""
