"""Who runs which cell, and when. Nothing here does any I/O."""
