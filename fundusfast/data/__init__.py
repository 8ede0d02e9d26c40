"""Manifests, images, augmentation, and the DALI and PyTorch loaders."""
