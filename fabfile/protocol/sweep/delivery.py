"""The frames in which finished attempts and output files travel to the controller."""

LOG_NAME = "fabfleet.log"
