"""Gets the project's files to the nodes."""
