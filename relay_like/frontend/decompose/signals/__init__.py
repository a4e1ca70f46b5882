"""Complex arithmetic and Fourier transforms, on real tensors."""
