"""The Axiom engine's model, kernels, files and trainer. The core reaches them only by name."""
