"""hosts.yaml: nodes, their selection, and importers for other tools' lists."""
