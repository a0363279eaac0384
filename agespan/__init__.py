"""Build an age-labelled longitudinal face dataset, fine-tune a matcher on it and measure the change.

Each command is a function that returns what its `--json` option prints. `run` does the whole job, and `demo` does it
offline on drawn faces. Unusable input raises InputError, and work that stops raises WorkError.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agespan.commands.audit import audit
    from agespan.commands.build import build
    from agespan.commands.compare import compare
    from agespan.commands.demo import demo
    from agespan.commands.edit import edit
    from agespan.commands.evaluate import evaluate
    from agespan.commands.export import export
    from agespan.commands.finetune import finetune
    from agespan.commands.forget import forget
    from agespan.commands.inspect import inspect
    from agespan.commands.metrics import metrics
    from agespan.commands.models import models
    from agespan.commands.run import run
    from agespan.commands.status import status
    from agespan.commands.study import study
    from agespan.commands.train_editor import train_editor
    from agespan.common.errors import InputError, WorkError

__version__ = "0.1.0"  # pyproject.toml reads it from here.

__all__ = [
    "InputError",
    "WorkError",
    "audit",
    "build",
    "compare",
    "demo",
    "edit",
    "evaluate",
    "export",
    "finetune",
    "forget",
    "inspect",
    "metrics",
    "models",
    "run",
    "status",
    "study",
    "train_editor",
]

# These libraries contact outside servers unless the variables are set before their import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `agespan --help` and an audit do not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'agespan' has no attribute {name!r}")
    module_name = "agespan.common.errors" if name.endswith("Error") else f"agespan.commands.{name}"
    return getattr(importlib.import_module(module_name), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
