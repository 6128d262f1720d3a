"""Where the kernel declines a line, the product reads it in Python. Here it declines them all."""

from shardwright import _kernel


def replace_kernel(patch) -> None:
    patch.setattr(_kernel, "scan_json", lambda data, *_: (0, 0, b"", []))
