"""What a queue knows and decides, the same for both back ends. No I/O."""
