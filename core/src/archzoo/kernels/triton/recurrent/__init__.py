"""The short convolution and the gated delta rule."""
