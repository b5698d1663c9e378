"""The gated delta rule: its request, checks and gradients."""
