"""The one YAML loader, typed access to settings, and placeholders."""
