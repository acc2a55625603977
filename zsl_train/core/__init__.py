"""What all methods share: the contract, the head, solvers and the trainer."""
