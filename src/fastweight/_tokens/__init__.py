"""From documents to token ids: the tokenizer, the validation split and the token cache."""
