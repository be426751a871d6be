"""Running kernels on a GPU: the driver, streams, device arrays and transfers."""
