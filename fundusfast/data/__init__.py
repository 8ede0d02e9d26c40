"""Manifests, images, their cache, augmentation, and the DALI and PyTorch loaders."""
