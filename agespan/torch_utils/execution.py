"""Use `torch.compile` and CUDA graphs, fall back to eager execution if either fails, and record which path ran."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from agespan.common import heartbeat
from agespan.common.settings import CompileMode
from agespan.torch_utils.cuda_graph import ExclusiveGpuContext, GraphCaptureError, replay_steps

log = logging.getLogger(__name__)

COMPILED = "compiled"
CUDA_GRAPH = "CUDA graph"
EAGER = "eager"

# Blocks of one class share their code object, so each width and resolution counts as a recompilation.
_RECOMPILE_LIMIT = 256
_COMPILE_GRACE_SECONDS = 300


def should_compile(setting: CompileMode, saves_time: bool) -> bool:
    """Resolve a `compile` setting. `saves_time` is the caller's estimate, which decides if the setting is `auto`."""
    return saves_time if setting == "auto" else setting == "always"


class StageRunner:
    """Runs the stages of a model, such as training and sampling, on the fastest execution path that works.

    Compiled code runs only inside `run_stage`, so that a compiler error always reaches its fallback.
    """

    def __init__(self, device: torch.device) -> None:
        self.paths: dict[str, str] = {}
        """The latest execution path of each stage: `eager`, `compiled`, `CUDA graph` or `compiled, CUDA graph`."""
        self.failures: dict[str, str] = {}
        """The error that disabled `COMPILED` or `CUDA_GRAPH`."""
        self._device = device
        self._use_compiled = False
        self._used_features: set[str] = set()

    def compile_function[Result](self, function: Callable[..., Result], **options: Any) -> Callable[..., Result]:
        """Return `function`, compiled on first use for each shape. `options` go to `torch.compile`."""
        _register_compile_heartbeat()
        compiled_function = torch.compile(function, dynamic=False, **options)

        def call_function(*arguments: Any, **keywords: Any) -> Result:
            if not self._use_compiled:
                return function(*arguments, **keywords)
            self._used_features.add(COMPILED)
            return compiled_function(*arguments, **keywords)

        return call_function

    def compile_modules(self, modules: Iterable[nn.Module], *, dynamic_batch: bool = False, **options: Any) -> None:
        """Compile each module's `forward` in place. With `dynamic_batch`, all batch sizes share one compilation."""
        for module in modules:
            compiled_forward = self.compile_function(module.forward, **options)
            if dynamic_batch:
                compiled_forward = _wrap_with_dynamic_batch(compiled_forward, eager_forward=module.forward)
            module.forward = compiled_forward

    def run_stage[Result](
        self, stage: str, operation: Callable[[], Result], *, use_compiled: bool = True, autotune: bool = False
    ) -> Result:
        """Return `operation()`. If compilation or graph capture fails, disable it and repeat `operation`.

        With `autotune`, cuDNN times its kernels for each new shape, which saves time only for shapes that recur.
        """
        while True:
            self._used_features.clear()
            self._use_compiled = use_compiled and COMPILED not in self.failures
            autotuning_context = _enable_autotuning() if autotune else nullcontext()
            try:
                with _patch_recompile_limit(), autotuning_context:
                    result = operation()
            except torch._dynamo.exc.TorchDynamoException as error:
                self._disable_feature(COMPILED, f"Compilation for {stage} failed", error)
            except GraphCaptureError as error:
                self._disable_feature(CUDA_GRAPH, f"CUDA graph capture for {stage} failed", error)
            else:
                used_features = [feature for feature in (COMPILED, CUDA_GRAPH) if feature in self._used_features]
                self.paths[stage] = ", ".join(used_features) or EAGER
                return result
            finally:
                self._use_compiled = False

    def run_steps(
        self,
        run_step: Callable[..., Tensor],
        batches: Iterable[Sequence[Tensor]],
        exclusive_gpu: ExclusiveGpuContext = nullcontext,
        *,
        capturable: bool = True,
    ) -> Iterator[Tensor]:
        """Yield the result of `run_step` for each batch of CPU tensors, through `replay_steps` where possible."""
        if capturable and self._device.type == "cuda" and CUDA_GRAPH not in self.failures:
            self._used_features.add(CUDA_GRAPH)
            return replay_steps(run_step, batches, self._device, exclusive_gpu)
        return (run_step(*(tensor.to(self._device) for tensor in batch)) for batch in batches)

    def _disable_feature(self, feature: str, description: str, error: Exception) -> None:
        """Record and log that `feature` failed. Raise `error` if it was already disabled, to end the retries."""
        if feature in self.failures:
            raise error
        cause = getattr(error, "inner_exception", error)
        first_line = str(cause).strip().partition("\n")[0]
        self.failures[feature] = f"{description} ({type(cause).__name__}: {first_line})"
        log.warning("%s. This worker continues without it, more slowly.", self.failures[feature])


def _wrap_with_dynamic_batch(
    compiled_forward: Callable[..., Any], eager_forward: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a `forward` that marks the first axis of each tensor argument as dynamic for the compiler."""

    def run_forward(batch: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if len(batch) == 1:  # torch would compile again for this size.
            return eager_forward(batch, *arguments, **keywords)
        for value in (batch, *arguments, *keywords.values()):
            if isinstance(value, Tensor):
                torch._dynamo.maybe_mark_dynamic(value, 0)
        return compiled_forward(batch, *arguments, **keywords)

    return run_forward


@contextmanager
def _enable_autotuning() -> Iterator[None]:
    """Enable cuDNN's benchmark mode. The flag applies to every thread of the process."""
    was_enabled = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


def _patch_recompile_limit() -> Any:
    return torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, accumulated_recompile_limit=_RECOMPILE_LIMIT)


@cache
def _register_compile_heartbeat() -> None:
    """Extend the worker's timeout whenever a compilation starts, since the compiler reports no progress."""
    torch._dynamo.callback.on_compile_start(lambda _: heartbeat.record_progress(grace_seconds=_COMPILE_GRACE_SECONDS))
