"""What is stored on disk: checkpoints, model folders, run folders and Axiom's files."""
