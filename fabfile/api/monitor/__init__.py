"""What the dashboard shows: runs and nodes, kept up to date at little cost for as long as someone looks."""
