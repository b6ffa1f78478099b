"""The controller, which observes, decides and acts, and a fleet of local processes for it."""
