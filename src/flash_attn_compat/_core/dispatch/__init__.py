"""What every operator shares: routing, the plan cache, and registration with PyTorch."""
