"""What runs the emitted operators: Inductor, Triton kernels, oneDNN and CUDA graphs."""
