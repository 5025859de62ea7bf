"""All that the product does, as a library. It prints nothing unasked, and never exits."""
