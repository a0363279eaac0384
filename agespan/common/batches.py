"""Choose batch sizes."""

import math


def get_balanced_batch_size(item_count: int, max_batch_size: int) -> int:
    """Return the smallest batch size that splits `item_count` items into as few batches as `max_batch_size` does."""
    batch_count = math.ceil(item_count / max_batch_size)
    return math.ceil(item_count / batch_count)
