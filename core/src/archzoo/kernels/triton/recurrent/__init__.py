"""The short convolution, the gated delta rule, and reading a step's states."""
