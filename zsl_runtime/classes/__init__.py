"""Changes to a bundle's class bank that need no training."""
