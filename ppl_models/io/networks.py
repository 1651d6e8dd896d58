"""Network files: BIF and UAI, plain or compressed with gzip."""

import gzip
import os
import zlib
from pathlib import Path

from ppl_models.io import bif, uai
from ppl_models.io.atomic import write_atomically
from ppl_models.io.network_file import NetworkFile

_FORMATS = {".bif": bif, ".uai": uai}
_MOST_CHARACTERS = 2**29


def _format(path: str | os.PathLike) -> tuple:
    name = Path(path).name.lower()
    if (found := _FORMATS.get(Path(name.removesuffix(".gz")).suffix)) is None:
        raise ValueError(f"The name {path} must end in .bif or .uai, which may be followed by .gz.")
    return found, name.endswith(".gz")


def parse_network(path: str | os.PathLike) -> NetworkFile:
    module, compressed = _format(path)
    try:
        with (gzip.open if compressed else open)(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except (UnicodeDecodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not {'gzip-compressed ' * compressed}UTF-8 text: {error}") from error
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"{path} is longer than the limit of {_MOST_CHARACTERS:,} characters.")
    try:
        return module.parse(text)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None


def write_network(path: str | os.PathLike, network: NetworkFile) -> None:
    module, compressed = _format(path)
    content = module.render(network).encode()
    write_atomically(path, gzip.compress(content, mtime=0) if compressed else content)
