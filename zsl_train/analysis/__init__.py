"""Diagnostics, clustering, transductive adaptation and speed baselines."""
