"""One download from its source into the tiers: small, large, or a range."""
