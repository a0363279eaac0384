"""Replay a training step as a CUDA graph. Launching its thousands of kernels takes longer than running them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch import Tensor

ExclusiveGpuContext = Callable[[], AbstractContextManager[None]]
"""Returns a context in which no other thread of the process uses the GPU."""


class GraphCaptureError(Exception):
    """A step that runs eagerly could not be captured."""


def replay_steps(
    run_step: Callable[..., Tensor],
    batches: Iterable[Sequence[Tensor]],
    device: torch.device,
    exclusive_gpu: ExclusiveGpuContext,
) -> Iterator[Tensor]:
    """Yield the result of `run_step` for each batch of CPU tensors. Each result overwrites the previous one.

    The first step runs eagerly, which compiles and selects its kernels. All batches must have the same shapes.
    `run_step` must not synchronize with the host, and must update persistent tensors in place. Raise
    GraphCaptureError if it cannot be captured.
    """
    remaining_batches = iter(batches)
    first_batch = next(remaining_batches, None)
    if first_batch is None:
        return
    inputs = [tensor.to(device) for tensor in first_batch]
    stream = _get_capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            result = run_step(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        yield result

        with exclusive_gpu():
            graph, result = _capture_graph(lambda: run_step(*inputs), stream)
        for batch in remaining_batches:
            for graph_input, tensor in zip(inputs, batch, strict=True):
                graph_input.copy_(tensor.pin_memory(), non_blocking=True)
            graph.replay()
            yield result
    finally:
        torch.cuda.synchronize()


def _capture_graph(run_step: Callable[[], Tensor], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Return the graph of `run_step`, and the tensor that each replay overwrites, or raise GraphCaptureError."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = run_step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # Ending an invalidated capture raises a second, generic error.
        raise GraphCaptureError(error.__context__ or error) from error
    return graph, result


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return one stream for the whole process, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()
