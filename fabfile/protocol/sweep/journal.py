"""The records of a node's journal."""

import json

MOST_LOSSES = 3
"""How often a cell may be lost with its pool or its disk before it counts as the cause."""

encode = json.JSONEncoder(separators=(",", ":")).encode
