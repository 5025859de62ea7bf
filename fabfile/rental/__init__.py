"""Starting and stopping a job on rented nodes."""
