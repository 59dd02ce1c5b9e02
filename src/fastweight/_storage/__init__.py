"""What is stored on disk: checkpoints, model folders and run folders."""
