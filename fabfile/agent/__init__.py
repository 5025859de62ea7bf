"""What runs on nodes. It uses only the standard library of Python 3.9, and the controller never imports it."""
