"""The base classes and shared field types of recipe sections."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

BatchSize = Annotated[int, Field(gt=0, le=4096)]
CompileMode = Literal["auto", "always", "never"]
CosineSimilarity = Annotated[float, Field(ge=-1, le=1)]


class Settings(BaseModel):
    """An immutable recipe section that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_unexpected_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Raise ValueError for a boolean in a field of another type. Pydantic would convert `steering: on` to 1."""
        items = value if isinstance(value, list | tuple) else [value]
        has_boolean = any(isinstance(item, bool) for item in items)
        if has_boolean and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("it does not accept a boolean such as true, on or yes")
        return value


class ModelSettings(Settings):
    """The recipe section of one model."""

    source: str
    """A local path, a hub id or `insightface:PACK/FILE`. It is resolved to a local path before the model loads."""
