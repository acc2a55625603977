"""The search for a faster encoder, and the accuracy check that bounds it."""
