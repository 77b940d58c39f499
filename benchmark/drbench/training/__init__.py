"""Backbones, caches and one resumable run. Needs PyTorch and timm, but not MLflow."""
