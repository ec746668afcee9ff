"""Times whole layers, and a hybrid stack of them."""
