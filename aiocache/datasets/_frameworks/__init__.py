"""What the datasets and samplers must know of the training framework around them."""
