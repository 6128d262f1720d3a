"""What the formats of text share: encodings, blocks, records and chunks."""
