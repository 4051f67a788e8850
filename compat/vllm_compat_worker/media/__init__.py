"""Generated images and sounds, and the processors that prepare them."""
