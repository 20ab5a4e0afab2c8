"""The file: safetensors, with the structure as JSON in its metadata."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyro_invariance.scm.model import SCM
from pyro_invariance.storage.decoding import Decoder
from pyro_invariance.storage.encoding import Encoder

VERSION = 1
_FORMAT = "pyro_invariance"


def save(fitted: Any, path: str | os.PathLike[str]) -> None:
    """Write a fit, a fitted estimator, or the parameters of an SCM to a file that :func:`load` opens on any machine.

    The file holds no training rows and no code. An existing one is replaced only once the new one is complete.

    Examples
    --------
    >>> import tempfile
    >>> from pyro_invariance import KClass
    >>> a = torch.linspace(0, 1, 50)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(KClass().fit(a + a.sin(), a.cos(), a), f"{folder}/fit.inv")
    ...     type(load(f"{folder}/fit.inv")).__name__
    'KClass'
    """
    is_own = type(fitted).__module__.startswith(_FORMAT)
    if not (isinstance(fitted, SCM) or (is_own and hasattr(fitted, "summary"))):
        raise ValueError(
            f"save takes a fit, a fitted estimator of this library or an SCM, but got {type(fitted).__name__}."
        )
    if hasattr(fitted, "get_params"):
        check_is_fitted(fitted)
    write_file(Path(path), fitted, "fit")


def load(path: str | os.PathLike[str], network: Any = None) -> Any:
    """Open a file of :func:`save`, on the CPU. It runs no code from the file.

    Parameters
    ----------
    network : optional
        What the file cannot hold because it is your code. For a network of your own class, pass an instance, of which
        a copy is filled. For a function ``phi``, pass that. For anything learnt in a Pyro model, pass a new
        :class:`SCM` of that model, whose parameters are set.
    """
    return read_file(Path(path), "fit", network)


def write_file(path: Path, value: Any, kind: str) -> None:
    encoder = Encoder()
    structure = json.dumps(encoder.encode(value))
    metadata = {"format": _FORMAT, "version": str(VERSION), "kind": kind, "structure": structure}
    content = safetensors.torch.save(encoder.tensors, metadata | {"sha256": _digest(structure, encoder.tensors)})
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read_file(path: Path, kind: str, network: Any = None) -> Any:
    try:
        with safetensors.safe_open(path, "pt", device="cpu") as file, torch.device("cpu"):
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or was not written by this library: {error}") from error
    version = metadata.get("version", "")
    if metadata.get("format") != _FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is damaged, or was not written by this library.")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has the newer format {version}; this release reads up to {VERSION}. Upgrade pyro_invariance."
        )
    if metadata.get("sha256") != _digest(metadata.get("structure", ""), tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum. Restore it from a copy.")
    if metadata.get("kind") != kind:
        raise ValueError(f"{path} holds a {metadata.get('kind')}, not a {kind}. Choose another path.")
    return Decoder(tensors, network).decode_all(json.loads(metadata["structure"]))


def _digest(structure: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
