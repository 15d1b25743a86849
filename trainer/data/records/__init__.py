"""The index of labelled samples that tables and shards share."""
