"""Tables, progress and reports. Only commands/ uses them."""
