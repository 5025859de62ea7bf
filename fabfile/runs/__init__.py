"""Run folders and remembered speeds: every path and format stored on the controller."""
