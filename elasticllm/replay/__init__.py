"""Sends a request trace to a server over HTTP, records what happens, and draws it."""
