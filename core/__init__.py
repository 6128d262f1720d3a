"""Turn tables into sharded TFRecords, and read them back. This imports neither Beam nor TensorFlow."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
__version__ = "0.3.0"
