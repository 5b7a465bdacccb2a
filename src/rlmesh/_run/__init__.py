"""The one loop: a lane over an env port and a model port, and the drivers that run it."""
