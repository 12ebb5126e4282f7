"""Tells a checkpoint from any other."""

import hashlib
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

# The files that identify a checkpoint. Its folder may also hold others, such as the input and the output.
_FILES = "*.safetensors", "*model*.bin", "*config.json", "*token*.json", "*.model", "vocab.*", "merges.txt", "*.jinja"
_CHUNK = 2**24


def identity_of(name: str) -> str:
    """Identifies a checkpoint that was loaded: by the digest of a folder's files, or its name and commit on the Hub."""
    if not Path(name).is_dir():
        configs = [try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json")]
        return "@".join([name, *(Path(path).parent.name for path in configs if isinstance(path, str))])
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _FILES for path in Path(name).glob(pattern)}):
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
    return digest.hexdigest()
