"""The saved-model file: safetensors, with a JSON record in its metadata. ``docs/saving.md`` describes the format."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from ppl_models.io.atomic import write_atomically

FORMAT_VERSION = 1
_KEY = "ppl_models"


def _checksum(record: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(record.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def flatten(groups: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{label}.{name}": value for label, members in groups.items() for name, value in members.items()}


def write(path: str | os.PathLike, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    text = json.dumps(record)
    metadata = {_KEY: text, "format_version": str(FORMAT_VERSION), "sha256": _checksum(text, tensors)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise ValueError(f"{path} is a safetensors file, but not a model saved by ppl_models.")
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a model saved by ppl_models, or it is truncated ({error}).") from error
    version = metadata.get("format_version", "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the version {FORMAT_VERSION} that this release reads. "
            "Upgrade ppl_models."
        )
    if version != str(FORMAT_VERSION) or metadata.get("sha256") != _checksum(metadata[_KEY], tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    try:
        return dict(json.loads(metadata[_KEY]).items()), tensors
    except (ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its record is not a JSON object.") from error
