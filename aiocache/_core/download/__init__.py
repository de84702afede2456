"""One download from its source into the tiers: by the plain path or the general one."""
