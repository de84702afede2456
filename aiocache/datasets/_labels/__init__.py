"""Label files, and what PaddleOCR does with them."""
