"""Decoding, augmenting and caching images, for every source that has them."""
