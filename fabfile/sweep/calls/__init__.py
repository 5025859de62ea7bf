"""An executor: a sweep on the ssh engine whose cells are pickled calls, added while it runs."""
