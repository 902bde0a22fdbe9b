"""What every report can do."""

import dataclasses
import json
import math
from typing import Any


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    def to_dict(self) -> dict[str, Any]:
        fields = (field for field in dataclasses.fields(self) if field.metadata.get("json", True))
        return {field.name: _plain(getattr(self, field.name)) for field in fields}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def __repr__(self) -> str:
        return str(self)


def warning_lines(warnings: list[str]) -> list[str]:
    return [f"Warning: {text}." for text in warnings]


def _plain(value: Any) -> Any:
    """Named tuples become objects, and numbers that JSON lacks become null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
