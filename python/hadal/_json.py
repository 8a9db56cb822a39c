"""Python's values as the JSON that the extension module reads."""

import base64
import io
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

Json = dict[str, Any]


def _data_url(image: Any) -> str:
    file = io.BytesIO()
    image.convert("RGB").save(file, "PNG", exif=image.getexif(), compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _plain(value: Any) -> Any:
    if hasattr(value, "getexif"):  # Pillow's images.
        return _data_url(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers.
        return value.tolist()
    if hasattr(value, "model_dump"):  # The openai package's messages.
        return value.model_dump(exclude_none=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"expected text, numbers, lists or dicts, found {type(value).__name__}")


def dump(value: object) -> str:
    return json.dumps(value, default=_plain, allow_nan=False)
