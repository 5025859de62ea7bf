"""The collection, for `inv`."""

from fabfile import ns

__all__ = ["ns"]
