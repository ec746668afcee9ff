"""What all kernels share, whatever they are written in: the device, versions and arithmetic."""
