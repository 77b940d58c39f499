"""AOR-DR. Yu et al., MICCAI 2025 (arXiv 2507.04978)."""

from drbench_methods.aordr.denoiser import Denoiser
from drbench_methods.aordr.diffusion import Diffusion
from drbench_methods.aordr.method import AorDr, Fusion, decode_bits, encode_bits

__all__ = ["AorDr", "Denoiser", "Diffusion", "Fusion", "decode_bits", "encode_bits"]
