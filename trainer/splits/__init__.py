"""What every data source does with its samples: indexing, holding out, naming and mixing them."""
