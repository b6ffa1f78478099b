"""Handing the device over to a trainer, and taking it back with the same weights or new ones."""
