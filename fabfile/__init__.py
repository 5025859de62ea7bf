"""fabfleet: the machines that you can SSH into, as a cluster. Only the names in `__all__` are public."""

from .cli import ns

__version__ = "0.1.0"
__all__ = ["__version__", "ns"]
