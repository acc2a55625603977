"""The `zsl` command. It parses, calls and prints; torch is imported only where it is needed."""
