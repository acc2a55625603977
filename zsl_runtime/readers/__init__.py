"""Readers of the user's files. Training and prediction share them, so they cannot drift."""
