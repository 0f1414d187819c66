"""Drawing views, and rendering them."""
