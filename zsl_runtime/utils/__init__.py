"""Utilities that are independent of bundles and samples."""
