"""What is stored on disk: model folders, run folders and checkpoints."""
