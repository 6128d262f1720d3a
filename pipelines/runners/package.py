"""Packing the running Shardwright for the workers, so that they run the same code as the launcher.

The package is made from the installed files, since there may be no source tree, build tool or index to ask.
"""

import base64
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import platform
import re
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwright import _kernel

_LAYERS = ("shardwright", "shardwright.transforms", "shardwright.pipelines", "shardwright.launch")
_WORKER_GLIBC_MINOR = 36  # Debian 12, which Beam's images are built on.
_EXTRA_OF_SCHEME = {"gs": "gcs", "s3": "s3", "bigquery": "bigquery"}  # The launcher reads other databases.
_EXTRA_OF_MODULE = {"PIL": "images", "tokenizers": "text", "deltalake": "delta", "pyiceberg": "iceberg"}

Files = dict[str, bytes]


def build_package(folder: Path, locations: Sequence[str], machine: str) -> Path:
    """A wheel where our kernel will load on the workers; else an sdist, which each worker compiles."""
    files = {name: data for layer in _LAYERS for name, data in _files_of(layer)}
    version = importlib.metadata.version("shardwright")
    requirements = _requirements(locations)
    if tag := _platform_tag(machine):
        files["shardwright/_kernel.abi3.so"] = Path(_kernel.__file__).read_bytes()
        return _write_wheel(folder, files, version, requirements, f"cp311-abi3-{tag}")
    return _write_sdist(folder, files, version, requirements)


def _files_of(module: str) -> Iterator[tuple[str, bytes]]:
    for root in map(Path, importlib.import_module(module).__path__):
        for path in sorted(root.rglob("*")):
            if path.suffix in (".py", ".pyi", ".c", ".h"):
                yield f"{module.replace('.', '/')}/{path.relative_to(root).as_posix()}", path.read_bytes()


def _requirements(locations: Sequence[str]) -> list[str]:
    """What Shardwright needs, with the extras that the job may use made unconditional."""
    extras = {_EXTRA_OF_SCHEME.get(location.partition("://")[0]) for location in locations}
    extras |= {extra for module, extra in _EXTRA_OF_MODULE.items() if importlib.util.find_spec(module)}
    needed = []
    for line in importlib.metadata.requires("shardwright") or ():
        extra = re.search(r"""; *extra *== *["'](.+)["']$""", line)
        if extra is None or extra[1] in extras:
            needed.append(line[: extra.start()].strip() if extra else line)
    return needed


def _platform_tag(machine: str) -> str | None:
    if (platform.system(), platform.machine()) != ("Linux", machine):
        return None
    versions = re.findall(rb"GLIBC_2\.(\d+)", Path(_kernel.__file__).read_bytes())
    if not versions or (minor := max(17, *map(int, versions))) > _WORKER_GLIBC_MINOR:
        return None
    return f"manylinux_2_{minor}_{machine}"


def _write_wheel(folder: Path, files: Files, version: str, requirements: list[str], tag: str) -> Path:
    info = f"shardwright-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", "Name: shardwright", f"Version: {version}"]
    metadata += [f"Requires-Dist: {line}" for line in requirements]
    wheel = ["Wheel-Version: 1.0", "Generator: shardwright", "Root-Is-Purelib: false", f"Tag: {tag}"]
    files = files | {f"{info}/METADATA": _lines(metadata), f"{info}/WHEEL": _lines(wheel)}
    record = [f"{name},sha256={_digest(data)},{len(data)}" for name, data in files.items()]
    files[f"{info}/RECORD"] = _lines([*record, f"{info}/RECORD,,"])
    path = folder / f"shardwright-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def _write_sdist(folder: Path, files: Files, version: str, requirements: list[str]) -> Path:
    sources = [name for name in files if re.fullmatch(r"shardwright/kernel/\w+\.c", name)]
    project = [
        '[build-system]\nrequires = ["setuptools>=77"]\nbuild-backend = "setuptools.build_meta"',
        f'[project]\nname = "shardwright"\nversion = "{version}"\ndependencies = {json.dumps(requirements)}',
        '[tool.setuptools]\npackages.find.include = ["shardwright*"]\npackage-data."*" = ["*.pyi"]',
        f'[[tool.setuptools.ext-modules]]\nname = "shardwright._kernel"\nsources = {json.dumps(sources)}',
        "py-limited-api = true",
    ]
    path = folder / f"shardwright-{version}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for name, data in (files | {"pyproject.toml": _lines(project)}).items():
            entry = tarfile.TarInfo(f"shardwright-{version}/{name}")
            entry.size, entry.mtime = len(data), 10**9  # A wheel cannot hold a date before 1980.
            archive.addfile(entry, io.BytesIO(data))
    return path


def _lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
