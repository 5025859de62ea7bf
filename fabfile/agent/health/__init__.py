"""What `doctor` and `bisect` measure on a node."""
