"""The `.zsl` file: its archive, manifest, class bank and validation."""
