"""Using a trained model: evaluating, generating, scoring and adapting."""
