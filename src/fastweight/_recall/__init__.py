"""A memory of the document and the corpus, which the network learns to use."""
