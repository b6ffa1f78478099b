"""Serves a trace on a virtual clock, with no GPU and no weights, to compare ways of scaling."""
