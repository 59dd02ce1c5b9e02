"""The readers of the formats that are not plain text. Each gives records."""
