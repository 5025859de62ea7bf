"""This node's part in a rented job."""
