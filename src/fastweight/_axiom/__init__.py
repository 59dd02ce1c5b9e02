"""The files of the Axiom engine."""
