"""Weight formats, and the layouts in which kernels read them."""
