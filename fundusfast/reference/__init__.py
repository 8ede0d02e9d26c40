"""Plain PyTorch: each op's specification, and what runs where a kernel cannot."""
